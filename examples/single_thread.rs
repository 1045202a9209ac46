//! Many connections and no thread but this one. The program asks for the next message of every
//! endpoint and takes them in whatever order they come, as with an I/O completion port.
//!
//! ```text
//! cargo run --example single_thread -- [ADAPTER]
//! ```
//!
//! The two ends of each connection count down to zero, in turns.

use std::{env, error::Error, fs, time::Duration};

use dapl::{Endpoint, Evd, Event, Flags, Options, Outcome, Pool, Post, Progress};

const CONNECTIONS: usize = 100;
const PATIENCE: Option<Duration> = Some(Duration::from_secs(30));

fn main() -> Result<(), Box<dyn Error>> {
    let name = env::args().nth(1).unwrap_or("tcp:127.0.0.1".into());
    // With no helper thread, connections move only while this thread waits or dequeues.
    let adapter = Options::new().progress(Progress::Manual).open(&name)?;
    let (port, pool) = (Evd::new(4 * CONNECTIONS), adapter.pool(8 * CONNECTIONS, 1)?);
    let listener = adapter.listen(0, &port)?;

    // An endpoint's token is its place in this table, so an event leads straight to it.
    let mut table = Vec::new();
    let open = |token: usize| -> dapl::Result<Endpoint> {
        let endpoint = adapter.endpoint(&port).token(token as u64).build()?;
        endpoint.recv(pool.get()?)?;
        Ok(endpoint)
    };
    for token in 0..CONNECTIONS {
        let endpoint = open(token)?;
        say(&endpoint, &pool, token as u8)?;
        endpoint.connect(adapter.info().address, listener.qualifier(), &[])?;
        table.push(Some(endpoint));
    }

    let (mut messages, mut ended) = (0, 0);
    while ended < 2 * CONNECTIONS {
        match port.wait(PATIENCE)? {
            Event::Incoming(incoming) => {
                let endpoint = open(table.len())?;
                incoming.accept(&endpoint, &[])?;
                table.push(Some(endpoint));
            }
            Event::Completion(done) => {
                let entry = &mut table[done.token() as usize];
                let Outcome::Received(message) = done.outcome() else { continue };
                messages += 1;
                match (message.as_slice(), &entry) {
                    (Some(&[left @ 1..=u8::MAX]), Some(endpoint)) => {
                        endpoint.recv(message)?;
                        say(endpoint, &pool, left - 1)?;
                    }
                    _ => *entry = None,
                }
            }
            Event::Connection(change) if change.is_final() => {
                table[change.token() as usize] = None;
                ended += 1;
            }
            _ => {}
        }
    }
    let threads = fs::read_dir("/proc/self/task")?.count();
    println!("{messages} messages on {CONNECTIONS} connections, with {threads} thread");
    Ok(())
}

fn say(endpoint: &Endpoint, pool: &Pool, number: u8) -> dapl::Result<()> {
    Ok(endpoint.post(Post::send(pool.copy_of(&[number])?).flags(Flags::SUPPRESS))?)
}
