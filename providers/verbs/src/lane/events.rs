//! A lane's slow sources: the connection manager, async events, other threads and timers.

use std::{io, time::Instant};

use dapl_evd::{
    AsyncKind,
    provider::{Connection, Context, End},
};
use rustix::event::{Timespec, epoll};

use super::{LOOK_INTERVAL, Lane, Owner, Source};
use crate::{
    device::Mail,
    ffi::{Tag, cm, cm_event},
    link::{Link, Step, Tools},
    request::Request,
};

/// The most events that one look takes from one source.
const BATCH: usize = 64;

impl Lane {
    /// Acts on whatever the descriptors and timers have. Returns whether there was anything.
    pub(super) fn look(&mut self, context: &mut Context) -> bool {
        let now = Instant::now();
        self.behind = false;
        let mut active = self.read_sources(context).unwrap_or_else(|error| {
            self.give_up(context, &error);
            true
        });
        while let Some(&(_, tag)) = self.tools.timers.first().filter(|timer| timer.0 <= now) {
            self.tools.timers.pop_first();
            self.forget(tag, |_| true);
            self.step_tagged(context, tag, |link, _, _| link.on_timeout());
            active = true;
        }
        self.next_look = Some(now + LOOK_INTERVAL).filter(|_| !self.behind);
        active
    }

    fn read_sources(&mut self, context: &mut Context) -> io::Result<bool> {
        let mut room = [const { std::mem::MaybeUninit::uninit() }; 3];
        let (ready, _) = epoll::wait(&self.poller, &mut room, Some(&Timespec::default()))?;
        let has = |source| ready.iter().any(|event| { event.data }.u64() == source as u64);
        if has(Source::Completions) {
            self.tools.queues.silence()?;
        }
        // An async event explains a failure better than the disconnect that follows it.
        if has(Source::Async) {
            self.read_batch(|lane| lane.tools.device.dispatch_event(context))?;
            self.read_mail(context);
        }
        if has(Source::Connections) {
            self.read_batch(|lane| {
                let event = lane.channel.next_event()?;
                Ok(event.map(|event| lane.on_event(context, event)).is_some())
            })?;
        }
        Ok(has(Source::Async) || has(Source::Connections))
    }

    fn read_batch(
        &mut self,
        mut read_one: impl FnMut(&mut Self) -> io::Result<bool>,
    ) -> io::Result<()> {
        for _ in 0..BATCH {
            if !read_one(self)? {
                return Ok(());
            }
        }
        self.behind = true;
        Ok(())
    }

    fn on_event(&mut self, context: &mut Context, cm::Event { tag, notice, request }: cm::Event) {
        tracing::trace!(?tag, notice.code, notice.status, "connection event");
        if notice.code == cm_event::RDMA_CM_EVENT_DEVICE_REMOVAL {
            return self.tools.device.fail(context, "was removed", notice.code);
        }
        // One that finds no listener is dropped, which refuses it.
        let request = request.map(|id| Box::new(Request::new(id, notice.reads)));
        let Some(tag) = tag else { return };
        match self.owners.get(&tag) {
            Some(Owner::Link(_)) => {
                self.step_tagged(context, tag, |link, tools, it| {
                    link.on_notice(tools, it, &notice)
                });
            }
            Some(&Owner::Listener { key, .. }) => {
                if let Some(request) = request
                    && let Some(peer) = request.peer(&self.tools.device)
                {
                    context.incoming(
                        key,
                        request,
                        (peer.into(), peer.port().into()),
                        &notice.private_data,
                    );
                }
            }
            Some(Owner::Lingering(_)) => self.forget(tag, |link| link.settle(&notice)),
            // Every lane's sentinel is told, and one speaks for all.
            Some(Owner::Sentinel { .. })
                if self.tools.device.lanes().iter().next().is_some_and(|it| it.0 == self.index) =>
            {
                let moved = notice.code == cm_event::RDMA_CM_EVENT_ADDR_CHANGE;
                context.report(
                    if moved { AsyncKind::AddressChanged } else { AsyncKind::Other },
                    notice.code,
                );
            }
            Some(Owner::Sentinel { .. }) | None => {}
        }
    }

    /// Returns whether there was any.
    #[inline]
    pub(super) fn read_mail(&mut self, context: &mut Context) -> bool {
        let mut any = false;
        while let Ok(mail) = self.mail.try_recv() {
            self.on_mail(context, mail);
            any = true;
        }
        any
    }

    #[cold]
    fn on_mail(&mut self, context: &mut Context, mail: Mail) {
        match mail {
            Mail::Alert(tag, code) => {
                self.step_tagged(context, tag, |link, tools, it| link.on_alert(tools, it, code));
            }
            Mail::Deferred(event) => self.on_event(context, event),
            Mail::Resolved(tag, answer) => {
                self.step_tagged(context, tag, |link, _, it| link.on_route(it, answer));
            }
            Mail::DialFailed(tag, error) => {
                self.forget(tag, |_| true);
                self.step_tagged(context, tag, |link, _, _| link.on_dial_failure(error));
            }
            Mail::DeviceFailed => self.abandon_device(context),
        }
    }

    fn step_tagged(
        &mut self,
        context: &mut Context,
        tag: Tag,
        step: impl FnOnce(&mut Link, &mut Tools, &mut Connection<'_>) -> Step,
    ) {
        if let Some(&Owner::Link(key)) = self.owners.get(&tag) {
            self.step(context, key, step);
        }
    }

    /// Destroys the lingering link with this tag, if there is one and it is `done`.
    fn forget(&mut self, tag: Tag, done: impl FnOnce(&Link) -> bool) {
        if matches!(self.owners.get(&tag), Some(Owner::Lingering(link)) if done(link))
            && let Some(Owner::Lingering(link)) = self.owners.remove(&tag)
        {
            link.destroy(&mut self.tools);
        }
    }

    /// A source cannot be read, as when its device has been unplugged.
    #[cold]
    pub(super) fn give_up(&mut self, context: &mut Context, error: &io::Error) {
        let code = error.raw_os_error().unwrap_or(0).unsigned_abs();
        self.tools.device.fail(context, &format!("has stopped answering ({error})"), code);
    }

    /// Ends every connection, and lets go of all that the lane has on the device.
    fn abandon_device(&mut self, context: &mut Context) {
        let Err(cause) = self.tools.device.check() else { return };
        for tag in self.owners.keys().copied().collect::<Vec<_>>() {
            self.step_tagged(context, tag, |_, _, _| Err(End::Broken(cause.clone())));
        }
        self.drain(context);
        self.release_all();
        self.tools.timers.clear();
        self.tools.queues.clear();
        cm::forget_removed_devices();
        // A dead descriptor stays readable for ever.
        self.sources().iter().for_each(|(_, source)| _ = epoll::delete(&self.poller, source));
    }
}
