//! A program with no thread but its own takes the next event of each of many endpoints.

use std::fs;

use dapl::{Evd, Event, Options, Outcome as Ended, Progress, WaitSet};

use crate::link::{LONG, Outcome, connect};

const CONNECTIONS: usize = 50;
const HOPS: u8 = 20;

pub(crate) fn serves_many_endpoints(name: &str) -> Outcome {
    let adapter = Options::new().progress(Progress::Manual).open(name)?;
    let (pool, set) = (adapter.pool(6 * CONNECTIONS, 8)?, WaitSet::new());
    let mut ends = Vec::new();
    for _ in 0..CONNECTIONS {
        let evds = [Evd::new(4), Evd::new(4)];
        ends.extend(connect(&adapter, evds.each_ref())?.into_iter().zip(evds));
    }
    for (key, (endpoint, evd)) in ends.iter().enumerate() {
        set.insert(evd, key as u64)?;
        endpoint.recv(pool.get()?)?;
    }
    // Each message names its connection, and goes to and fro until its count runs out.
    for (connection, (client, _)) in ends.iter().step_by(2).enumerate() {
        client.send(pool.copy_of(&[connection as u8, HOPS])?)?;
    }
    let mut finished = 0;
    while finished < CONNECTIONS {
        let key = set.wait(LONG)? as usize;
        let (endpoint, evd) = &ends[key];
        let Some(Event::Completion(done)) = evd.dequeue()? else { return Err("no event".into()) };
        assert_eq!(done.endpoint(), endpoint.id());
        let Ended::Received(message) = done.outcome() else { continue };
        let [connection, hops] = message.to_vec()[..] else { return Err("a bad message".into()) };
        assert_eq!(usize::from(connection), key / 2);
        endpoint.recv(message)?;
        match hops.checked_sub(1) {
            Some(hops) => endpoint.send(pool.copy_of(&[connection, hops])?)?,
            None => finished += 1,
        }
    }
    assert_eq!(fs::read_dir("/proc/self/task")?.count(), 1);
    Ok(())
}
