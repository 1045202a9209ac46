//! How a lane takes a connection from a connect or an accept to a session.

use std::{any::Any, os::fd::AsFd, time::Instant};

use dapl_evd::{
    Address, Error, Result,
    provider::{ConnectionKey, Context, End, KeyTable, Settings},
};

use super::{
    Lane,
    dialing::Dialing,
    entry::{Entry, Stage},
    finish,
    greeting::Greeting,
    listeners::Request,
    session::Session,
};
use crate::{
    engine::{
        Engine,
        handshake::{Offer, Terms},
    },
    link::{Edge, Link, Network, socket},
    wire::startup::Kind,
};

impl<N: Network> Lane<N> {
    pub(super) fn start_dialing(
        &mut self,
        key: ConnectionKey,
        (address, qualifier): (Address, u64),
        private_data: &[u8],
        context: &mut Context,
    ) -> Result<()> {
        let settings = *context.connection(key).ok_or(Error::Closed)?.settings();
        let deadline = Instant::now().checked_add(settings.connect_timeout);
        let asked = self.network.dial(address, qualifier)?.and_then(|socket| {
            let offer = self.offer(&settings);
            let mut dialing = Dialing::new(key, (socket, qualifier), offer, private_data, deadline);
            Ok((dialing.ask()?, dialing))
        });
        match asked {
            Ok((sent, dialing)) => {
                let slot = self.insert(key, Stage::Dialing(Box::new(dialing)))?;
                self.follow_up(slot, !sent, context);
            }
            Err(reason) => finish(context, key, reason),
        }
        Ok(())
    }

    fn offer(&self, settings: &Settings) -> Offer {
        let depth = settings.read_depth as u16;
        Offer { crc: self.options.crc, reads_in: depth, reads_out: depth }
    }

    fn open_session(
        &self,
        key: ConnectionKey,
        (link, terms): (N::Link, Terms),
        private_data: &[u8],
        context: &mut Context,
    ) -> Result<Session<N::Link>> {
        let mut connection = context.connection(key).ok_or(Error::Closed)?;
        let settings = *connection.settings();
        let engine = Engine::new(terms, connection.domain::<KeyTable>().ok_or(Error::WrongZone)?);
        if !engine.awaits_ready() {
            connection.established(private_data);
        }
        Ok(Session::new((link, engine), key, &settings, &self.options))
    }

    /// Answers a request, and returns the slot of its session.
    pub(super) fn try_accept(
        &mut self,
        key: ConnectionKey,
        request: Box<dyn Any>,
        private_data: &[u8],
        context: &mut Context,
    ) -> Result<usize> {
        let Request { socket, startup } = *request.downcast().map_err(|_| Error::WrongZone)?;
        let offer = self.offer(context.connection(key).ok_or(Error::Closed)?.settings());
        let (reply, terms) = offer.answer(startup);
        let (reply, attachment) =
            (reply.encode(Kind::Reply, private_data), self.network.attachment()?);
        socket::send_startup(socket.as_fd(), &reply, attachment.as_ref().map(AsFd::as_fd))
            .map_err(|errno| Error::os("answer the peer", errno))?;
        let link = N::link(socket, attachment, false)?;
        let session = self.open_session(key, (link, terms), &[], context)?;
        self.insert(key, Stage::Open(session))
    }

    /// Carries a connecting side's handshake on.
    pub(super) fn dial(&mut self, slot: usize, edge: Edge, context: &mut Context) {
        let Stage::Dialing(dialing) = &mut self.entries[slot].stage else { return };
        let terms = match dialing.proceed() {
            Ok(Some(terms)) => terms,
            Ok(None) => return,
            Err(reason) => return self.fail(slot, reason, context),
        };
        let Entry { stage: Stage::Dialing(dialing), .. } = self.entries.remove(slot) else {
            return;
        };
        let Dialing { key, greeting: Greeting { socket, gatherer, attachment }, .. } = *dialing;
        self.poller.remove(&socket);
        let private_data = gatherer.frame().map_or(&[][..], |(_, private_data)| private_data);
        let opened = N::link(socket, attachment, true).and_then(|mut link| {
            link.notified(edge);
            let session = self.open_session(key, (link, terms), private_data, context)?;
            self.insert(key, Stage::Open(session))
        });
        match opened {
            Ok(slot) => drop(self.attend(slot, true, context)),
            Err(error) => finish(context, key, End::Broken(error)),
        }
    }
}
