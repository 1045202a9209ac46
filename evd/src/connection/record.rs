//! Admits an endpoint's posts, and carries its sequencer's events to their routes.

use std::{
    collections::VecDeque,
    mem,
    sync::{Arc, Weak},
};

use super::sequencer::{Due, Sequencer, Side};
use crate::{
    EndpointId, Error, Flags, Info, Post, Result, StreamKind, Zone,
    dispatch::{Body, Port, Pusher, Queue, Source},
    progress::{Aftermath, LaneCore},
    provider::{ConnectionKey, Settings, Work},
    shared_queue::SharedCore,
};

pub(crate) struct Record {
    pub(crate) id: EndpointId,
    pub(crate) key: ConnectionKey,
    pub(crate) sequencer: Sequencer,
    pub(crate) settings: Settings,
    pub(crate) zone: Zone,
    pub(crate) shared: Option<Arc<SharedCore>>,
    /// It is on the shared queue's list of connections that wait for a receive.
    pub(crate) starved: bool,
    /// By [`StreamKind`]. A port is missing while an upcall has it, and once its stream has ended.
    /// Boxed, so that lending one moves a single word.
    ports: [Option<Box<Port>>; 4],
    slots: [Slots; 2],
    unsignalled: bool,
    touched: bool,
    /// Its next events are promised to a handler, so nothing may be delivered past them.
    held: Option<Due>,
}

/// Counts the posts of one direction whose completions have not been taken.
struct Slots {
    depth: usize,
    posted: u64,
    /// What `source` last said, so that a post rarely reads the consumer's cache line.
    freed: u64,
    source: Arc<Source>,
}

/// What the connections of a lane share when they deliver.
pub(crate) struct Outbox {
    /// The lane's last stamp.
    pub(crate) clock: u64,
    pub(crate) lane: Weak<LaneCore>,
    pub(crate) after: Aftermath,
}

pub(crate) enum Delivery {
    UpToDate,
    NeedsUpcall,
    /// The final event is delivered, and the record can go.
    Finished,
}

/// An endpoint's choices about waking.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Signalling {
    pub(crate) unsignalled: bool,
    pub(crate) solicited_only: bool,
}

impl Record {
    pub(crate) fn new(
        (id, key): (EndpointId, ConnectionKey),
        settings: Settings,
        signalling: Signalling,
        ports: [Port; 4],
        zone: Zone,
        shared: Option<Arc<SharedCore>>,
    ) -> Self {
        let slots = |side: Side, depth| {
            let source = ports[side.stream() as usize].source().clone();
            Slots { depth, posted: 0, freed: 0, source }
        };
        Self {
            id,
            key,
            sequencer: Sequencer::new(signalling.solicited_only),
            slots: [
                slots(Side::Requests, settings.request_depth),
                slots(Side::Receives, settings.receive_depth),
            ],
            settings,
            zone,
            shared,
            starved: false,
            ports: ports.map(|port| Some(port.into())),
            unsignalled: signalling.unsignalled,
            touched: false,
            held: None,
        }
    }

    pub(crate) fn outstanding(&self, kind: StreamKind) -> usize {
        let side = [Side::Requests, Side::Receives].into_iter().find(|side| side.stream() == kind);
        let slots = side.map(|side| &self.slots[side as usize]);
        slots.map_or(0, |slots| (slots.posted - slots.source.freed()) as usize)
    }

    /// Checks a post and gives it a slot, which takes its buffers. A refusal leaves it as it was.
    #[inline(always)]
    pub(crate) fn admit(&mut self, post: &mut Post, info: &Info) -> Result<()> {
        // Each arm is compiled for its own side.
        match Side::of(post) {
            Side::Requests => self.admit_to(Side::Requests, post, info),
            Side::Receives => self.admit_to(Side::Receives, post, info),
        }
    }

    #[inline(always)]
    fn admit_to(&mut self, side: Side, post: &mut Post, info: &Info) -> Result<()> {
        if !self.sequencer.accepts(side) {
            return Err(Error::WrongState(self.sequencer.state()));
        }
        post.check(info, self.zone.id(), self.settings.segments)?;
        if post.flags.contains(Flags::UNSIGNALLED) && !self.unsignalled {
            return Err(Error::InvalidArgument("the endpoint does not allow unsignalled posts"));
        }
        let slots = &mut self.slots[side as usize];
        if slots.posted - slots.freed >= slots.depth as u64 {
            if side == Side::Receives && self.shared.is_some() {
                return Err(Error::InvalidArgument("post receives to the endpoint's shared queue"));
            }
            slots.freed = slots.source.freed();
            if slots.posted - slots.freed >= slots.depth as u64 {
                return Err(Error::QueueFull { capacity: slots.depth });
            }
        }
        slots.posted += 1;
        self.sequencer.post(side, post);
        Ok(())
    }

    /// Moves a receive from the shared queue to this endpoint: `slot`, or else the oldest.
    pub(crate) fn borrow_shared(&mut self, slot: Option<u32>, after: &mut Aftermath) -> Option<()> {
        let shared = self.shared.as_ref()?;
        let work = match slot {
            Some(slot) => shared.claim(slot, after),
            None if self.sequencer.accepts(Side::Receives) => {
                let (lane, listed) = (self.slots[0].source.lane(), &mut self.starved);
                let enlist =
                    || (!mem::replace(listed, true)).then(|| (lane.clone(), self.key, self.id));
                shared.take(enlist, after)
            }
            None => None,
        };
        work.map(|mut work| self.sequencer.post(Side::Receives, &mut work.post))
    }

    #[inline]
    pub(crate) fn touch(&mut self, touched: &mut Vec<ConnectionKey>) {
        if !mem::replace(&mut self.touched, true) {
            touched.push(self.key);
        }
    }

    /// Queues the events that are due, up to the first that goes to a handler.
    pub(crate) fn deliver(&mut self, outbox: &mut Outbox) -> Delivery {
        self.touched = false;
        while self.held.is_none()
            && let Some(due) = self.sequencer.due()
        {
            if due == Due::Final {
                // Whoever takes the final event must find that the endpoint feeds no EVD.
                self.ports[StreamKind::Connection as usize + 1..].fill_with(|| None);
            }
            if !self.queue_run(due, outbox) {
                return Delivery::NeedsUpcall;
            }
        }
        let finished = self.held.is_none() && self.sequencer.is_finished();
        if finished { Delivery::Finished } else { Delivery::UpToDate }
    }

    /// [`deliver`](Self::deliver), for a sequencer that is [steady](Sequencer::is_steady).
    #[inline(always)]
    pub(crate) fn deliver_successes(&mut self, outbox: &mut Outbox) -> Delivery {
        self.touched = false;
        let queued = self.held.is_some()
            || self.queue_successes(Side::Requests, outbox)
                && self.queue_successes(Side::Receives, outbox);
        if queued { Delivery::UpToDate } else { Delivery::NeedsUpcall }
    }

    #[inline(always)]
    fn queue_successes(&mut self, side: Side, outbox: &mut Outbox) -> bool {
        // These need no queue, and so no lock.
        while let Some(work) = self.sequencer.pop_suppressed(side) {
            suppress(work, &self.slots[side as usize].source, &mut outbox.after);
        }
        !self.sequencer.has_success(side) || self.queue_run(Due::Completion(side), outbox)
    }

    /// Queues the events that are due on one stream. Returns `false` if they are for a handler, and
    /// holds them for it.
    #[inline(always)]
    fn queue_run(&mut self, due: Due, outbox: &mut Outbox) -> bool {
        let Some(port) = &mut self.ports[due.stream() as usize] else {
            unreachable!("an event is due after its stream has ended")
        };
        let (sequencer, Outbox { clock, lane, after }) = (&mut self.sequencer, outbox);
        let queued = !port.seems_handled()
            && port.push(
                after,
                #[inline(always)]
                |queue, source| {
                    if queue.has_handler() {
                        return false;
                    }
                    push_run(sequencer, due, queue, source, clock);
                    if due == Due::Final {
                        queue.end(source, lane.upgrade().as_ref());
                    }
                    true
                },
            );
        if !queued {
            self.held = Some(due);
        }
        queued
    }

    /// Moves the events that were promised to a handler into `run`, and lends out their port.
    pub(crate) fn begin_upcall(
        &mut self,
        run: &mut VecDeque<Body>,
        after: &mut Aftermath,
    ) -> Option<(StreamKind, Box<Port>)> {
        let due = self.held?;
        let port = self.ports[due.stream() as usize].take()?;

        if let Due::Completion(side) = due {
            while let Some(work) = self.sequencer.pop_completion(side) {
                if work.succeeded_with(Flags::SUPPRESS) {
                    suppress(work, port.source(), after);
                } else {
                    // Made once there is room for it, so that it is written in place.
                    run.resize_with(run.len() + 1, || Body::Completion(work.vacate()));
                }
            }
        } else if self.sequencer.due() == Some(due) {
            // Otherwise a success has become due first, and delivery starts over.
            run.extend(self.sequencer.pop_notice());
        }
        Some((due.stream(), port))
    }

    pub(crate) fn end_upcall(
        &mut self,
        kind: StreamKind,
        mut port: Box<Port>,
        run: &mut VecDeque<Body>,
        Outbox { clock, after, .. }: &mut Outbox,
    ) -> Option<Arc<Queue>> {
        let queue = (!run.is_empty()).then(|| {
            port.push(after, |queue, _| {
                queue.synchronise(*clock);
                run.drain(..).for_each(|body| queue.push_unhandled(body));
                *clock = queue.synchronise(0);
            });
            port.queue().clone()
        });
        self.ports[kind as usize] = Some(port).filter(|_| !self.sequencer.is_finished());
        self.held = None;
        queue
    }
}

/// Queues the events that are due on one stream.
#[inline(always)]
fn push_run(
    sequencer: &mut Sequencer,
    due: Due,
    queue: &mut Pusher<'_>,
    source: &Source,
    clock: &mut u64,
) {
    queue.synchronise(*clock);
    if let Due::Completion(side) = due {
        while let Some(work) = sequencer.pop_completion(side) {
            if work.succeeded_with(Flags::SUPPRESS) {
                suppress(work, source, queue.after);
            } else {
                queue.push(
                    work.succeeded_with(Flags::UNSIGNALLED),
                    #[inline(always)]
                    || Body::Completion(work.vacate()),
                );
            }
        }
    } else if let Some(notice) = sequencer.pop_notice() {
        queue.push(false, || notice);
    }
    *clock = queue.synchronise(0);
}

#[inline(always)]
fn suppress(work: &mut Work, source: &Source, after: &mut Aftermath) {
    after.release(work.vacate().buffers);
    source.count_bypassed();
}
