//! One thread waits on many EVDs, from several adapters, and learns which has events.
//!
//! ```text
//! cargo run --example wait_set -- [ADAPTER]...
//! ```

use std::{env, error::Error, time::Duration};

use dapl::{Adapter, Endpoint, Evd, Event, Listener, Outcome, Pool, WaitSet};

const CLIENTS_PER_ADAPTER: usize = 50;
const PATIENCE: Option<Duration> = Some(Duration::from_secs(30));

/// What an EVD of the set belongs to. Its key is its index.
enum Member {
    Door { adapter: Adapter, pool: Pool, _listener: Listener },
    Guest { _endpoint: Endpoint },
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut names = Vec::from_iter(env::args().skip(1));
    if names.is_empty() {
        names = vec!["tcp:127.0.0.1".into(), "shm".into()];
    }
    let (set, mut members) = (WaitSet::new(), Vec::new());
    let (unwatched, mut clients) = (Evd::new(256), Vec::new());
    for name in &names {
        let (adapter, evd) = (dapl::open(name)?, Evd::new(16));
        let (listener, pool) = (adapter.listen(0, &evd)?, adapter.pool(128, 64)?);
        for number in 0..CLIENTS_PER_ADAPTER {
            let client = adapter.endpoint(&unwatched).build()?;
            client.send(pool.copy_of(format!("client {number} on {name}").as_bytes())?)?;
            client.connect(adapter.info().address, listener.qualifier(), &[])?;
            clients.push(client);
        }
        set.insert(&evd, members.len() as u64)?;
        members.push((evd, Member::Door { adapter, pool, _listener: listener }));
    }

    let mut greetings = 0;
    while greetings < clients.len() {
        let key = set.wait(PATIENCE)?;
        let (evd, member) = &members[key as usize];
        // One event a turn is fair. An EVD that has more goes to the back of the ready list.
        match (evd.dequeue()?, member) {
            (Some(Event::Incoming(incoming)), Member::Door { adapter, pool, .. }) => {
                // An EVD costs no descriptor and no thread, so each connection can have one.
                let own = Evd::new(4);
                let endpoint = adapter.endpoint(&own).build()?;
                endpoint.recv(pool.get()?)?;
                incoming.accept(&endpoint, &[])?;
                set.insert(&own, members.len() as u64)?;
                members.push((own, Member::Guest { _endpoint: endpoint }));
            }
            (Some(Event::Completion(done)), _) => {
                if let Outcome::Received(greeting) = done.outcome() {
                    println!("EVD {key}: {}", greeting.to_vec().escape_ascii());
                    greetings += 1;
                }
            }
            _ => {}
        }
    }
    println!("{greetings} greetings through {} EVDs", set.len());
    Ok(())
}
