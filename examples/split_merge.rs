//! Moves a connection's receives to another thread's EVD under traffic, then takes them back.
//! Every message is seen once, in order.
//!
//! ```text
//! cargo run --example split_merge -- [ADAPTER]
//! ```

use std::{env, error::Error, ops::Range, thread, time::Duration};

use dapl::{Evd, Event, Flags, Outcome, Post, StreamKind};

type Result<T> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const MESSAGES: u8 = 12;
const PATIENCE: Option<Duration> = Some(Duration::from_secs(30));

fn main() -> Result<()> {
    let adapter = dapl::open(env::args().nth(1).as_deref().unwrap_or("tcp:127.0.0.1"))?;
    let pool = adapter.pool(2 * usize::from(MESSAGES), 1)?;
    let (all, senders) = (Evd::new(64), Evd::new(64));
    let listener = adapter.listen(0, &all)?;

    // Requests that are posted now leave as soon as the connection is established.
    let sender = adapter.endpoint(&senders).build()?;
    for number in 0..MESSAGES {
        sender.post(Post::send(pool.copy_of(&[number])?).flags(Flags::SUPPRESS))?;
    }
    sender.connect(adapter.info().address, listener.qualifier(), &[])?;

    let receiver = adapter.endpoint(&all).build()?;
    for _ in 0..MESSAGES {
        receiver.recv(pool.get()?)?;
    }
    let Event::Incoming(incoming) = all.wait(PATIENCE)? else { return Err("no caller".into()) };
    incoming.accept(&receiver, &[])?;
    consume("main", &all, 0..4)?;

    // The stream moves with whatever it has queued. The connection's other streams stay.
    let side = Evd::new(64);
    all.split([receiver.stream(StreamKind::Receives)], &side)?;
    let worker = thread::scope(|scope| scope.spawn(|| consume("worker", &side, 4..8)).join());
    worker.expect("the worker does not panic")?;

    // What the worker left unread comes back in its place.
    all.merge(&side)?;
    consume("main", &all, 8..MESSAGES)?;

    drop(receiver);
    if let Event::Connection(change) = all.wait(PATIENCE)? {
        println!("main: {change}");
    }
    Ok(())
}

/// Takes events from `evd` until it has had the messages `expected`.
fn consume(who: &str, evd: &Evd, mut expected: Range<u8>) -> Result<()> {
    while !expected.is_empty() {
        match evd.wait(PATIENCE)? {
            Event::Completion(done) => match (done.outcome(), expected.next()) {
                (Outcome::Received(message), Some(number)) if message.to_vec() == [number] => {
                    println!("{who}: message {number}");
                }
                (outcome, _) => return Err(format!("unexpected {outcome:?}").into()),
            },
            Event::Connection(change) => println!("{who}: {change}"),
            _ => {}
        }
    }
    Ok(())
}
