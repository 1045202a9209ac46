//! Simulated hosts connect by what a real OpenSM answers. `tests/lab/ats` runs this as node1.
#![cfg(feature = "cli")]

use std::{process::Command, sync::Arc, time::Duration};

use dapl::{
    Change, ConnectionEvent, Error, Evd, Event, ats,
    sim::{Fabric, Host},
};

type Outcome<T = ()> = Result<T, Box<dyn std::error::Error>>;

const QUALIFIER: u64 = 7471;
const PATIENCE: Option<Duration> = Some(Duration::from_secs(30));

fn dapl_on(node: &str, arguments: &str) -> Outcome {
    let mut dapl = Command::new(env!("CARGO_BIN_EXE_dapl"));
    assert!(dapl.env("SIM_HOST", node).args(arguments.split(' ')).status()?.success());
    Ok(())
}

/// Connects, and has `server` accept if it is asked. `meanwhile` runs once `connect` has returned.
fn connect(
    client: &Host,
    address: &str,
    server: &Host,
    meanwhile: impl FnOnce() -> Outcome,
) -> Outcome<ConnectionEvent> {
    let evd = Evd::new(8);
    let _listener = server.adapter().listen(QUALIFIER, &evd)?;
    let (near, far) =
        (client.adapter().endpoint(&evd).build()?, server.adapter().endpoint(&evd).build()?);
    near.connect(address.parse()?, QUALIFIER, &[])?;
    meanwhile()?;
    loop {
        match evd.wait(PATIENCE)? {
            Event::Incoming(incoming) => incoming.accept(&far, &[])?,
            Event::Connection(event) if event.endpoint() == near.id() => return Ok(event),
            _ => {}
        }
    }
}

#[test]
#[ignore = "needs tests/lab/ats"]
fn two_sim_hosts_connect_by_the_administrators_answer() -> Outcome {
    let lab = std::env::var("SA_LAB")?;
    let manager = |verb| {
        assert!(Command::new(&lab).args(["--sm", verb]).status()?.success());
        Ok(())
    };
    // Only the administrator knows of 10.7.0.7: the fabric has these hosts under other addresses.
    let fabric = Fabric::real_time(1);
    let client = fabric.build_host().resolver(Arc::new(ats::system()?)).open()?;
    let node2 = fabric.build_host().gid("fe80::2:c900:2:1".parse()?).open()?;
    let node3 = fabric.build_host().gid("fe80::2:c900:3:1".parse()?).open()?;
    let attempt = |address, server| connect(&client, address, server, || Ok(()));

    dapl_on("node2", "ats publish 10.7.0.7")?;
    manager("pause")?;
    let event = connect(&client, "10.7.0.7", &node2, || manager("resume"))?;
    assert_eq!(event.change(), Change::Established, "{event}");

    let event = attempt("10.7.0.8", &node2)?;
    assert!(event.is_final() && event.change() == Change::Unreachable);
    let Some(Error::Resolve(cause)) = event.cause() else { panic!("{event}") };
    let Some(ats::Error::Chain(causes)) = cause.downcast_ref() else { panic!("{event}") };
    assert!(causes.contains(&ats::Error::UnknownAddress("10.7.0.8".parse()?)));

    // The address moves. The cached route fails once, and is forgotten for it.
    dapl_on("node2", "ats withdraw 10.7.0.7")?;
    dapl_on("node3", "ats publish 10.7.0.7")?;
    assert!(attempt("10.7.0.7", &node3)?.is_final());
    assert_eq!(attempt("10.7.0.7", &node3)?.change(), Change::Established);
    Ok(())
}
