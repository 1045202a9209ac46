//! An EVD in somebody else's event loop. This one is `poll(2)`; epoll, mio and tokio's `AsyncFd`
//! take the descriptor in the same way. Standard input goes through a connection to standard output.
//!
//! ```text
//! echo hello | cargo run --example descriptor -- [ADAPTER]
//! ```

use std::{
    env,
    error::Error,
    io::{self, Write},
};

use dapl::{Change, Disconnect, Evd, Event, Outcome};
use rustix::event::{PollFd, PollFlags, poll};

fn main() -> Result<(), Box<dyn Error>> {
    let adapter = dapl::open(env::args().nth(1).as_deref().unwrap_or("tcp:127.0.0.1"))?;
    let (evd, pool) = (Evd::new(16), adapter.pool(2, 16 << 10)?);
    let listener = adapter.listen(0, &evd)?;
    let (inlet, outlet) = (adapter.endpoint(&evd).build()?, adapter.endpoint(&evd).build()?);
    outlet.recv(pool.get()?)?;
    inlet.connect(adapter.info().address, listener.qualifier(), &[])?;

    let (descriptor, stdin, mut stdout) = (evd.descriptor()?, io::stdin(), io::stdout());
    // Input is left unread while anything is due: at first, that each end is established.
    let (mut due, mut open) = (2, 2);
    while open > 0 {
        let mut fds = [PollFd::new(&descriptor, PollFlags::IN), PollFd::new(&stdin, PollFlags::IN)];
        let watched = if due == 0 { &mut fds[..] } else { &mut fds[..1] };
        rustix::io::retry_on_intr(|| poll(watched, None))?;

        if !fds[1].revents().is_empty() {
            let mut buffer = pool.get()?;
            buffer.set_len(buffer.capacity())?;
            match rustix::io::read(&stdin, &mut *buffer)? {
                0 => inlet.disconnect(Disconnect::Graceful),
                len => buffer.set_len(len).and_then(|()| Ok(inlet.send(buffer)?))?,
            }
            due = 2;
        }

        // The descriptor is never read. It stays readable until the events are taken.
        while let Some(event) = evd.dequeue()? {
            match event {
                Event::Incoming(incoming) => incoming.accept(&outlet, &[])?,
                Event::Connection(change) => match change.change() {
                    Change::Established => due -= 1,
                    Change::Disconnected => open -= 1,
                    _ => return Err(change.to_string().into()),
                },
                Event::Completion(done) => match done.outcome() {
                    Outcome::Sent(_) => due -= 1,
                    Outcome::Received(message) => {
                        message.iter().try_for_each(|bytes| stdout.write_all(bytes))?;
                        stdout.flush()?;
                        outlet.recv(message)?;
                        due -= 1;
                    }
                    _ => {}
                },
                _ => {}
            }
        }
    }
    Ok(())
}
