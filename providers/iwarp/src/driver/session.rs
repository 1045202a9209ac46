//! A connection whose handshake frames have crossed: an engine, its link, and their deadlines.

use std::time::{Duration, Instant};

use dapl_evd::provider::{ConnectionKey, Context, End, Settings};

use super::{Options, earlier};
use crate::{
    engine::{Engine, Input, Output, Spares, Stop, Turn},
    link::Link,
    wire::fault::Fault,
};

#[derive(Debug)]
pub(super) struct Session<L> {
    pub(super) link: L,
    pub(super) engine: Engine,
    /// `None` once the connection is drained, and only lingers.
    pub(super) key: Option<ConnectionKey>,
    /// When the accept, the disconnect or the lingering must be over.
    limit: Option<Instant>,
    /// When our sends stop waiting for the peer's first frame.
    leads: Option<Instant>,
    /// When the message that waits for a receive stops waiting.
    starves: Option<Instant>,
    disconnect_timeout: Duration,
    receive_timeout: Duration,
}

impl<L: Link> Session<L> {
    pub(super) fn new(
        (link, engine): (L, Engine),
        key: ConnectionKey,
        settings: &Settings,
        options: &Options,
    ) -> Self {
        let after = |waits: bool, timeout| waits.then(Instant::now)?.checked_add(timeout);
        Self {
            limit: after(engine.awaits_ready(), settings.connect_timeout),
            leads: after(engine.awaits_message(), options.first_frame_timeout),
            link,
            engine,
            key: Some(key),
            starves: None,
            disconnect_timeout: settings.disconnect_timeout,
            receive_timeout: options.receive_timeout,
        }
    }

    /// Whether [`serve`](Self::serve) could get anything done.
    #[inline]
    pub(super) fn may_have_work(&self) -> bool {
        self.may_receive() || self.may_transmit()
    }

    #[inline]
    fn may_receive(&self) -> bool {
        let input = self.engine.input;
        input == Input::Resumed || input.is_read() && self.link.may_have_input()
    }

    #[inline]
    fn may_transmit(&self) -> bool {
        matches!(self.engine.output, Output::Ready | Output::Blocked)
    }

    /// Moves what can be moved, inwards too if `receive`. Returns whether anything was.
    #[inline(always)]
    pub(super) fn serve(
        &mut self,
        receive: bool,
        context: &mut Context,
        spares: &mut Spares,
    ) -> bool {
        if self.key.is_none() {
            return self.engine.linger(&mut self.link, spares);
        }
        let received = receive && self.may_receive() && self.receive(context, spares);
        received | (self.may_transmit() && self.transmit(context, spares))
    }

    #[inline(never)]
    fn receive(&mut self, context: &mut Context, spares: &mut Spares) -> bool {
        let Some(key) = self.key else { return false };
        let accepting = self.engine.awaits_ready();
        let moved =
            match self.engine.receive(&mut Turn { stream: &mut self.link, context, key }, spares) {
                Ok(moved) => moved,
                Err(stop) => return self.stop_for(stop, context, spares),
            };
        if accepting && !self.engine.awaits_ready() {
            self.limit = None;
        }
        if self.engine.input != Input::Starved {
            self.starves = None;
        } else if moved || self.starves.is_none() {
            self.starves = Instant::now().checked_add(self.receive_timeout);
        }
        moved
    }

    #[inline(never)]
    fn transmit(&mut self, context: &mut Context, spares: &mut Spares) -> bool {
        let Some(key) = self.key else { return false };
        let moved =
            self.engine.transmit(&mut Turn { stream: &mut self.link, context, key }, spares);
        moved.unwrap_or_else(|stop| self.stop_for(stop, context, spares))
    }

    /// Stops for the engine's own reason, which counts as having moved.
    #[cold]
    fn stop_for(&mut self, stop: Stop, context: &mut Context, spares: &mut Spares) -> bool {
        self.stop(stop, None, context, spares);
        true
    }

    /// Starts a graceful disconnect.
    pub(super) fn close(&mut self) {
        self.engine.close();
        self.limit_to_disconnect_timeout();
    }

    fn limit_to_disconnect_timeout(&mut self) {
        self.limit = earlier(self.limit, Instant::now().checked_add(self.disconnect_timeout));
    }

    /// Ends and drains the connection, for `reason` or else the engine's, and starts to linger.
    #[cold]
    pub(super) fn stop(
        &mut self,
        stop: Stop,
        reason: Option<End>,
        context: &mut Context,
        spares: &mut Spares,
    ) {
        let Some(key) = self.key.take() else { return };
        let engines_reason = self.engine.stop(stop, spares);
        super::finish(context, key, reason.unwrap_or(engines_reason));
        self.limit_to_disconnect_timeout();
        self.engine.linger(&mut self.link, spares);
    }

    /// Says goodbye as far as that can be done at once. The link is dropped next.
    pub(super) fn abandon(&mut self, spares: &mut Spares) {
        if self.key.take().is_some() {
            self.engine.stop(Stop::Closed, spares);
        }
        self.engine.linger(&mut self.link, spares);
    }

    /// Whether nothing is left to do, not even lingering.
    #[inline]
    pub(super) fn is_over(&self) -> bool {
        self.key.is_none() && self.engine.input == Input::Over && self.engine.output == Output::Over
    }

    /// Cheaper than working out which it is.
    #[inline]
    pub(super) fn may_have_deadline(&self) -> bool {
        self.limit.is_some() | self.starves.is_some() | self.engine.awaits_message()
    }

    pub(super) fn deadline(&self) -> Option<Instant> {
        earlier(
            earlier(self.limit, self.starves()),
            self.leads.filter(|_| self.engine.awaits_message()),
        )
    }

    #[inline]
    fn starves(&self) -> Option<Instant> {
        self.starves.filter(|_| self.engine.input == Input::Starved)
    }

    /// Acts on a deadline that has passed. Returns whether the session has time left.
    pub(super) fn expire(
        &mut self,
        now: Instant,
        context: &mut Context,
        spares: &mut Spares,
    ) -> bool {
        // What has arrived or was posted in time counts, however late this thread is to see it.
        self.serve(true, context, spares);
        let passed = |deadline: Option<Instant>| deadline.is_some_and(|deadline| deadline <= now);
        if passed(self.limit) {
            // A peer that has all we sent, and merely never answers, does not spoil a disconnect.
            let clean = self.engine.has_closed() && self.link.has_delivered();
            self.stop(if clean { Stop::Closed } else { Stop::GaveUp }, None, context, spares);
            return false;
        }
        if passed(self.leads) {
            self.engine.take_the_lead();
        }
        if passed(self.starves()) {
            self.stop(Fault::NoReceive.into(), None, context, spares);
        }
        true
    }

    /// Asks the link for an edge when there is work. Returns `false` if there already is.
    pub(super) fn park(&mut self) -> bool {
        let Engine { input, output, .. } = self.engine;
        input != Input::Resumed
            && output != Output::Ready
            && self.link.park(input.is_read(), output == Output::Blocked)
    }
}
