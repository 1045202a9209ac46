//! A thread-per-core server. One thread accepts, and each worker serves its share of the
//! connections on a lane of its own, so workers never contend.
//!
//! ```text
//! cargo run --example workers -- [ADAPTER]
//! ```

use std::{collections::HashMap, env, error::Error, sync::mpsc, thread, time::Duration};

use dapl::{Adapter, Evd, Event, Incoming, Outcome};

const CLIENTS_PER_WORKER: usize = 4;
const PATIENCE: Option<Duration> = Some(Duration::from_secs(30));

fn main() -> Result<(), Box<dyn Error>> {
    let adapter = dapl::open(env::args().nth(1).as_deref().unwrap_or("tcp:127.0.0.1"))?;
    let door = Evd::new(64);
    let listener = adapter.listen(0, &door)?;
    let cores = thread::available_parallelism()?.get();
    thread::scope(|scope| {
        let (adapter, door, mut workers) = (&adapter, &door, Vec::new());
        for number in 0..cores {
            let (evd, (handoff, requests)) = (Evd::new(256), mpsc::channel());
            workers.push((evd.clone(), handoff));
            scope.spawn(move || report(work(number, adapter, &evd, &requests)));
        }
        scope.spawn(move || report(distribute(door, &workers)));

        let visited = visit(adapter, listener.qualifier(), cores * CLIENTS_PER_WORKER);
        door.abort();
        visited
    })
}

/// Closing an EVD is how these threads are told to stop.
fn report(result: dapl::Result<()>) {
    match result {
        Ok(()) | Err(dapl::Error::Closed) => {}
        Err(error) => eprintln!("a thread failed: {error}"),
    }
}

/// Deals requests to the workers in turn. A software event tells a worker that it has one.
fn distribute(door: &Evd, workers: &[(Evd, mpsc::Sender<Incoming>)]) -> dapl::Result<()> {
    let ended = workers.iter().cycle().try_for_each(|(evd, handoff)| {
        if let Event::Incoming(incoming) = door.wait(None)?
            && handoff.send(incoming).is_ok()
        {
            evd.post_wait(0, PATIENCE)?;
        }
        Ok(())
    });
    workers.iter().for_each(|(evd, _)| evd.abort());
    ended
}

/// Tells each of its clients who is serving it.
fn work(
    number: usize,
    adapter: &Adapter,
    evd: &Evd,
    requests: &mpsc::Receiver<Incoming>,
) -> dapl::Result<()> {
    let (lane, pool, mut peers) = (adapter.new_lane()?, adapter.pool(1, 64)?, HashMap::new());
    let greeting = pool.copy_of(format!("worker {number}").as_bytes())?.freeze();
    loop {
        match evd.wait(None)? {
            Event::Software(_) => {
                for incoming in requests.try_iter() {
                    // A request from the listener's lane can be accepted on any other.
                    let peer = lane.endpoint(evd).build()?;
                    peer.send(greeting.clone())?;
                    incoming.accept(&peer, &[])?;
                    peers.insert(peer.id(), peer);
                }
            }
            Event::Connection(change) if change.is_final() => {
                peers.remove(&change.endpoint());
            }
            _ => {}
        }
    }
}

/// Connects `count` clients at once, and prints what each is told.
fn visit(adapter: &Adapter, port: u64, count: usize) -> Result<(), Box<dyn Error>> {
    let (evd, pool, mut clients) = (Evd::new(2 * count), adapter.pool(count, 64)?, Vec::new());
    for token in 0..count as u64 {
        let client = adapter.endpoint(&evd).token(token).build()?;
        client.recv(pool.get()?)?;
        client.connect(adapter.info().address, port, &[])?;
        clients.push(client);
    }
    let mut greeted = 0;
    while greeted < count {
        match evd.wait(PATIENCE)? {
            Event::Completion(done) => {
                let token = done.token();
                if let Outcome::Received(greeting) = done.outcome() {
                    println!("client {token} is served by {}", greeting.to_vec().escape_ascii());
                    greeted += 1;
                }
            }
            Event::Connection(change) if change.is_final() => {
                return Err(change.to_string().into());
            }
            _ => {}
        }
    }
    Ok(())
}
