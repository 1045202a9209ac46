//! A server with no loop and no queue: each kind of event is a call to a method, on whichever
//! thread drives the lane. It answers in capitals.
//!
//! ```text
//! cargo run --example upcalls -- [ADAPTER]
//! ```

use std::{
    collections::HashMap,
    env,
    error::Error,
    sync::{Mutex, MutexGuard},
    time::Duration,
};

use dapl::{
    Adapter, Completion, ConnectionEvent, Endpoint, EndpointId, Evd, Event, Flags, Handler,
    Incoming, Outcome, Policy, Pool, Post,
};

const PATIENCE: Option<Duration> = Some(Duration::from_secs(30));

struct Shouter {
    adapter: Adapter,
    evd: Evd,
    pool: Pool,
    peers: Mutex<HashMap<EndpointId, Endpoint>>,
}

impl Handler for Shouter {
    fn incoming(&self, incoming: Incoming) {
        self.admit(incoming).unwrap_or_else(|error| eprintln!("turned a client away: {error}"));
    }

    fn completion(&self, done: Completion) {
        let id = done.endpoint();
        let Outcome::Received(message) = done.outcome() else { return };
        let (Ok(mut text), mut peers) = (message.into_buffer(), self.peers()) else { return };
        text.make_ascii_uppercase();
        // No upcall runs inside a post, so it is safe to post with a lock of our own held.
        let answered = peers.get(&id).map(|peer| -> dapl::Result<()> {
            peer.recv(self.pool.get()?)?;
            Ok(peer.post(Post::send(text).flags(Flags::SUPPRESS))?)
        });
        if let Some(Err(_)) = answered {
            peers.remove(&id);
        }
    }

    fn connection(&self, event: ConnectionEvent) {
        if event.is_final() {
            self.peers().remove(&event.endpoint());
        }
    }
}

impl Shouter {
    fn admit(&self, incoming: Incoming) -> dapl::Result<()> {
        let peer = self.adapter.endpoint(&self.evd).build()?;
        peer.recv(self.pool.get()?)?;
        incoming.accept(&peer, &[])?;
        // Calls come one at a time, so none for this peer can come before it is in the table.
        self.peers().insert(peer.id(), peer);
        Ok(())
    }

    fn peers(&self) -> MutexGuard<'_, HashMap<EndpointId, Endpoint>> {
        self.peers.lock().expect("no call panics with the lock")
    }
}

fn main() -> Result<(), Box<dyn Error>> {
    let adapter = dapl::open(env::args().nth(1).as_deref().unwrap_or("tcp:127.0.0.1"))?;
    let (evd, pool) = (Evd::new(16), adapter.pool(64, 256)?);
    let peers = Mutex::default();
    let shouter = Shouter { adapter: adapter.clone(), evd: evd.clone(), pool: pool.clone(), peers };
    evd.set_handler(shouter, Policy::Serial)?;
    let listener = adapter.listen(0, &evd)?;

    // The client takes its events from a queue, as usual.
    let answers = Evd::new(16);
    let client = adapter.endpoint(&answers).build()?;
    client.connect(adapter.info().address, listener.qualifier(), &[])?;
    for word in ["typed", "upcalls", "skip", "the", "queue"] {
        client.recv(pool.get()?)?;
        client.post(Post::send(pool.copy_of(word.as_bytes())?).flags(Flags::SUPPRESS))?;
        loop {
            if let Event::Completion(done) = answers.wait(PATIENCE)? {
                let Outcome::Received(answer) = done.outcome() else { Err("no answer")? };
                break println!("{}", answer.to_vec().escape_ascii());
            }
        }
    }

    // This waits for running calls and drops the handler, which holds a clone of its own EVD.
    Ok(evd.remove_handler()?)
}
