//! Disconnecting, closing, and what is left afterwards.

use std::{mem, time::Duration};

use dapl_evd::{
    Disconnect,
    provider::{Connection, End},
};

use super::{Course, Link, Step, Tools, stopped};
use crate::{
    device::Device,
    ffi::cm,
    pair::Pair,
    phase::{Phase, Reaction},
};

/// How long a stopped queue pair may take to say that it has finished with its shared receive
/// queue. Destroying it sooner could discard completions, and some devices never say.
const LAST_RECEIVE_GRACE: Duration = Duration::from_millis(100);

/// How long requests that are in flight when the peer disconnects may take to succeed. Those that it
/// never received give no sign.
const ACKNOWLEDGEMENT_GRACE: Duration = Duration::from_millis(100);

impl Link {
    /// The connection manager says that it is over. A goodbye can overtake, within the device, the
    /// acknowledgement of a send that the peer has received, and stopping now would flush that send.
    pub(super) fn on_end(
        &mut self,
        tools: &mut Tools,
        connection: &mut Connection<'_>,
        reason: End,
    ) -> Step {
        let awaits_acknowledgements = matches!(reason, End::Disconnected)
            && !tools.device.is_iwarp
            && self.course < Course::Forsaken
            && self.has_requests_in_flight();
        if !awaits_acknowledgements {
            return Err(reason);
        }
        connection.end(reason);
        self.course = Course::Forsaken;
        self.set_timer(tools, Some(ACKNOWLEDGEMENT_GRACE));
        Ok(())
    }

    pub(super) fn has_requests_in_flight(&self) -> bool {
        self.pair.as_ref().is_some_and(|pair| pair.in_flight > 0)
    }

    pub(crate) fn disconnect(
        &mut self,
        tools: &mut Tools,
        connection: &mut Connection<'_>,
        how: Disconnect,
    ) -> Step {
        match (how, self.course) {
            (Disconnect::Graceful, Course::Running) => {
                self.wind_down(tools, connection, Course::Finishing);
                self.finish(tools, connection)
            }
            (Disconnect::Graceful, _) => Ok(()),
            // The kernel's iWARP manager treats a close in the middle of an accept as its own bug.
            _ if tools.device.is_iwarp && self.phase == Phase::Accepting => {
                self.wind_down(tools, connection, Course::Doomed);
                Ok(())
            }
            _ => Err(End::Disconnected),
        }
    }

    /// Changes course. The first change starts the disconnect timeout.
    pub(super) fn wind_down(
        &mut self,
        tools: &mut Tools,
        connection: &Connection<'_>,
        course: Course,
    ) {
        if self.course == Course::Running {
            self.set_timer(tools, Some(connection.settings().disconnect_timeout));
        }
        self.course = self.course.max(course);
    }

    /// Goes on with a graceful disconnect, if the requests have finished.
    pub(super) fn finish(&mut self, tools: &mut Tools, connection: &mut Connection<'_>) -> Step {
        if connection.unfinished_requests() > 0 {
            return Ok(());
        }
        self.course = Course::Parting;
        match self.pair.as_mut().filter(|pair| tools.device.is_iwarp && pair.may_read) {
            Some(pair) => {
                pair.probe(&mut tools.chain).or_else(|it| self.halt(tools, connection, it))
            }
            None => self.say_goodbye(),
        }
    }

    /// Tells the peer. The queue pair goes on receiving, and acknowledging, until the answer comes.
    pub(super) fn say_goodbye(&mut self) -> Step {
        if !matches!(self.phase, Phase::Unconfirmed | Phase::Connected) {
            return Ok(());
        }
        self.phase = Phase::Disconnecting;
        self.tell_peer()
    }

    pub(super) fn tell_peer(&self) -> Step {
        // It fails if the peer's goodbye or the device's removal has come first.
        self.id.disconnect().map_err(|_| End::Disconnected)
    }

    pub(crate) fn on_timeout(&mut self) -> Step {
        self.deadline = None;
        Err(match self.course {
            Course::Parting if self.phase == Phase::Disconnecting => End::Disconnected,
            Course::Running | Course::Finishing | Course::Parting => End::TimedOut,
            Course::Forsaken => End::Disconnected,
            Course::Doomed => End::Broken(stopped()),
            Course::Stopped | Course::Closed => {
                self.receiving = false;
                End::Disconnected
            }
        })
    }

    /// Stops the queue pair and tells the peer. Returns true once, when the link can be drained.
    /// Until then a later step will fail too, and this must be called again.
    pub(crate) fn close(
        &mut self,
        tools: &mut Tools,
        connection: &mut Connection<'_>,
        reason: End,
    ) -> bool {
        if self.course < Course::Stopped {
            tracing::debug!(?connection, ?reason, phase = ?self.phase, "closing");
            let blames_route =
                matches!(reason, End::Unreachable(_) | End::Refused(_) | End::TimedOut);
            if let Some(resolver) =
                tools.resolver.as_ref().filter(|_| self.unproven_route && blames_route)
            {
                resolver.invalidate(self.peer.ip());
            }
            connection.end(reason);
            self.stop();
            self.set_timer(tools, Some(LAST_RECEIVE_GRACE));
        }
        let shares = self.pair.as_ref().is_some_and(|pair| pair.shares_receives);
        let waits =
            shares && self.receiving && !tools.device.is_iwarp && tools.device.check().is_ok();
        !waits && mem::replace(&mut self.course, Course::Closed) != Course::Closed
    }

    pub(crate) fn stop(&mut self) {
        self.course = self.course.max(Course::Stopped);
        _ = self.say_goodbye();
        self.pair.iter_mut().for_each(Pair::stop);
    }

    /// Whether destroying it would wait for the peer, as it does during an iWARP handshake.
    pub(crate) fn is_stuck(&self, device: &Device) -> bool {
        device.is_iwarp && self.phase.is_handshake()
    }

    /// Whether a drained link must be kept until the connection manager's next event: because it is
    /// stuck, or so that the kernel repeats a goodbye that gets lost.
    pub(crate) fn lingers(&mut self, tools: &mut Tools, patience: Duration) -> bool {
        if let Some(pair) = &self.pair
            && tools.sharers.get(&pair.number) == Some(&self.key)
        {
            tools.sharers.remove(&pair.number);
        }
        if self.is_stuck(&tools.device) {
            self.set_timer(tools, None);
            tools.abandoned += 1;
            return true;
        }
        let unanswered = self.phase == Phase::Disconnecting && !tools.device.is_iwarp;
        self.set_timer(tools, Some(patience));
        self.pair.take().into_iter().for_each(|pair| tools.queues.release(pair.booking));
        unanswered
    }

    /// Acts on an event of a lingering link. Returns whether it has nothing more to wait for.
    pub(crate) fn settle(&self, notice: &cm::Notice) -> bool {
        match self.phase.react(notice, self.peer) {
            Reaction::RepeatGoodbye => self.tell_peer().is_err(),
            reaction => matches!(reaction, Reaction::Establish | Reaction::End(_)),
        }
    }

    pub(crate) fn destroy(mut self, tools: &mut Tools) {
        self.set_timer(tools, None);
        tools.abandoned -= usize::from(self.is_stuck(&tools.device));
        drop(self.id);
        self.pair.into_iter().for_each(|pair| tools.queues.release(pair.booking));
    }
}
