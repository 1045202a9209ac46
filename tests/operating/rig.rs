//! An adapter that does all its work on the test's own thread.

use dapl::{
    Adapter, Change, ConnectionEvent, Endpoint, Evd, Event, Incoming, Listener, Options, Progress,
};

use crate::link::{LONG, Outcome};

pub(crate) struct Rig {
    pub(crate) adapter: Adapter,
    pub(crate) requests: Evd,
    /// Its backlog is 1.
    pub(crate) listener: Listener,
    /// For the client, and for the server.
    pub(crate) near: Evd,
    pub(crate) far: Evd,
}

impl Rig {
    pub(crate) fn open(name: &str) -> Outcome<Self> {
        Self::on(Options::new().progress(Progress::Manual).open(name)?)
    }

    pub(crate) fn on(adapter: Adapter) -> Outcome<Self> {
        let [requests, near, far] = [(); 3].map(|()| Evd::new(16));
        let listener = adapter.listener(&requests).backlog(1).listen(0)?;
        Ok(Self { adapter, requests, listener, near, far })
    }

    /// A client and a server, both unconnected.
    pub(crate) fn endpoints(&self) -> Outcome<[Endpoint; 2]> {
        Ok([self.adapter.endpoint(&self.near).build()?, self.adapter.endpoint(&self.far).build()?])
    }

    pub(crate) fn dial(&self, client: &Endpoint) -> Outcome {
        Ok(client.connect(self.adapter.info().address, self.listener.qualifier(), &[])?)
    }

    pub(crate) fn incoming(&self) -> Outcome<Incoming> {
        match self.requests.wait(LONG)? {
            Event::Incoming(incoming) => Ok(incoming),
            other => Err(format!("unexpected {other:?}").into()),
        }
    }

    /// Connects them, and takes their established events.
    pub(crate) fn join(&self, client: &Endpoint, server: &Endpoint) -> Outcome {
        self.dial(client)?;
        self.incoming()?.accept(server, &[])?;
        for evd in [&self.near, &self.far] {
            assert_eq!(next_change(evd)?.change(), Change::Established);
        }
        Ok(())
    }
}

/// Takes events up to the next connection event.
pub(crate) fn next_change(evd: &Evd) -> Outcome<ConnectionEvent> {
    loop {
        if let Event::Connection(event) = evd.wait(LONG)? {
            return Ok(event);
        }
    }
}

pub(crate) fn take(evd: &Evd, count: usize) -> Outcome {
    for _ in 0..count {
        evd.wait(LONG)?;
    }
    Ok(())
}
