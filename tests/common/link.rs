//! Connects two endpoints of one adapter.

use std::{error::Error, time::Duration};

use dapl::{Adapter, Change, Endpoint, Evd, Event};

pub(crate) type Outcome<T = ()> = Result<T, Box<dyn Error>>;

pub(crate) const ADAPTERS: [&str; 3] = ["sim", "tcp:127.0.0.1", "shm"];
/// For a wait that must end by itself. Only a failing test lasts this long.
pub(crate) const LONG: Option<Duration> = Some(Duration::from_secs(60));

/// A client and a server, routed to the two EVDs, whose established events have been taken.
pub(crate) fn connect(adapter: &Adapter, evds: [&Evd; 2]) -> Outcome<[Endpoint; 2]> {
    let requests = Evd::new(1);
    let listener = adapter.listen(0, &requests)?;
    let (client, server) = (adapter.endpoint(evds[0]).build()?, adapter.endpoint(evds[1]).build()?);
    client.connect(adapter.info().address, listener.qualifier(), &[])?;
    let Event::Incoming(incoming) = requests.wait(LONG)? else { return Err("no request".into()) };
    incoming.accept(&server, &[])?;
    for evd in evds {
        let event = evd.wait(LONG)?;
        assert!(matches!(&event, Event::Connection(it) if it.change() == Change::Established));
    }
    Ok([client, server])
}
