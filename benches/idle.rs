//! Counts the wake-ups of a process that holds 1,000 idle connections, for five seconds.
//!
//! `cargo bench --bench idle [-- ADAPTER]`. Both ends of each connection are in this process, with
//! the helper thread running and one consumer blocked on their EVD.

use std::{env, error::Error, fs, thread, time::Duration};

use dapl::{Evd, Event};

const CONNECTIONS: usize = 1000;
const WATCH: Duration = Duration::from_secs(5);

fn main() -> Result<(), Box<dyn Error>> {
    let name = env::args().skip(1).find(|it| it != "--bench").unwrap_or("tcp:127.0.0.1".into());
    let (adapter, evd) = (dapl::open(&name)?, Evd::new(64));
    let (listener, pool) = (adapter.listen(0, &evd)?, adapter.pool(2 * CONNECTIONS, 64)?);
    let mut endpoints = Vec::new();
    for _ in 0..CONNECTIONS {
        let [client, server] = [adapter.endpoint(&evd).build()?, adapter.endpoint(&evd).build()?];
        client.recv(pool.get()?)?;
        server.recv(pool.get()?)?;
        client.connect(adapter.info().address, listener.qualifier(), &[])?;
        for _ in 0..3 {
            match evd.wait(None)? {
                Event::Incoming(incoming) => incoming.accept(&server, &[])?,
                Event::Connection(event) if !event.is_final() => {}
                other => return Err(format!("unexpected {other:?}").into()),
            }
        }
        endpoints.push([client, server]);
    }

    thread::scope(|scope| {
        scope.spawn(|| evd.wait(None).map(drop));
        // The waiter spins, and the helper's lease runs out, before either is idle.
        thread::sleep(Duration::from_millis(200));
        let before = switches();
        thread::sleep(WATCH);
        let after = switches();
        evd.abort();
        println!(
            "{name}: {} wake-ups in {WATCH:?} with {CONNECTIONS} idle connections",
            after? - before?
        );
        Ok(())
    })
}

/// How often the kernel has switched away from any thread but the main one, which does the counting.
fn switches() -> Result<u64, Box<dyn Error>> {
    let mut total = 0;
    for task in fs::read_dir("/proc/self/task")? {
        let task = task?;
        if task.file_name() != *std::process::id().to_string() {
            let status = fs::read_to_string(task.path().join("status"))?;
            for (_, count) in status.lines().filter_map(|line| line.split_once("ctxt_switches:")) {
                total += count.trim().parse::<u64>()?;
            }
        }
    }
    Ok(total)
}
