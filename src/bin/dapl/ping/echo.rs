//! The listening side of `dapl ping`, for any number of clients at once.

use std::collections::HashMap;

use anyhow::{Context, Result, ensure};
use dapl::{Address, Buffers, Change, Endpoint, Event, Incoming, Outcome};

use super::GREETING;
use crate::{
    link,
    meeting::{LISTENER_MEMORY, Server},
};

/// A client has two buffers, so that one can be posted while the other is echoed.
const BUFFERS: usize = 2;

struct Client {
    endpoint: Endpoint,
    address: Address,
    memory: usize,
    messages: u64,
    /// An echo is on its way, so no receive is posted for the message that would follow `held`.
    echoing: bool,
    held: Option<Buffers>,
}

pub(super) fn serve(server: &Server) -> Result<()> {
    let (mut clients, mut memory) = (HashMap::new(), 0);
    loop {
        match server.evd.wait(None)? {
            Event::Incoming(incoming) => match Client::new(server, &incoming, memory) {
                Ok(client) => match incoming.accept(&client.endpoint, &[]) {
                    Ok(()) => {
                        memory += client.memory;
                        clients.insert(client.endpoint.id(), client);
                    }
                    Err(refused) => {
                        let (why, incoming) = refused.into_parts();
                        server.reject(incoming, &why.into());
                    }
                },
                Err(why) => server.reject(incoming, &why),
            },
            Event::Completion(done) => {
                if let Some(client) = clients.get_mut(&done.endpoint()) {
                    client.advance(done.outcome());
                }
            }
            Event::Connection(end) if end.is_final() => {
                let Some(client) = clients.remove(&end.endpoint()) else { continue };
                memory -= client.memory;
                let served = match end.change() {
                    Change::Disconnected => Ok(client.messages),
                    _ => Err(link::ending(&end)),
                };
                if !server.conclude(client.address, served)? {
                    return Ok(());
                }
            }
            _ => {}
        }
    }
}

impl Client {
    /// An endpoint with its receives posted, if the client fits beside the memory that is `taken`.
    fn new(server: &Server, incoming: &Incoming, taken: usize) -> Result<Self> {
        let size = incoming.private_data().strip_prefix(GREETING).and_then(<[u8]>::first_chunk);
        let size = u32::from_be_bytes(*size.context("this listener serves `dapl ping`")?) as usize;
        let memory = size.saturating_mul(BUFFERS);
        ensure!(
            memory <= LISTENER_MEMORY - taken,
            "messages of {size} bytes would take the listener above its limit of {LISTENER_MEMORY}"
        );
        let pool = server.adapter.pool(BUFFERS, size.max(1))?;
        let endpoint = server.lane.endpoint(&server.evd).build()?;
        for _ in 0..BUFFERS {
            endpoint.recv(pool.get()?)?;
        }
        let address = incoming.peer().0;
        Ok(Self { endpoint, address, memory, messages: 0, echoing: false, held: None })
    }

    /// A post is refused only when the connection is ending, which its final event then reports.
    fn advance(&mut self, outcome: Outcome) {
        match outcome {
            Outcome::Received(message) => {
                self.messages += 1;
                self.held = Some(message);
            }
            Outcome::Sent(buffer) => self.echoing = self.endpoint.recv(buffer).is_err(),
            _ => {}
        }
        if let Some(message) = self.held.take_if(|_| !self.echoing) {
            self.echoing = true;
            drop(self.endpoint.send(message));
        }
    }
}
