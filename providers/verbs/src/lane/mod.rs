//! A lane: merges completions, connection events and async events into reports to the library.
//!
//! Completions are read from memory at every poll. The other sources need a system call, so a lane
//! *looks* at them only after a sleep, and now and then while it spins.

mod events;

use std::{
    any::Any,
    io, mem,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    sync::{Arc, mpsc},
    task::Waker,
    time::{Duration, Instant},
};

use dapl_ats::Resolver;
use dapl_evd::{
    Address, Disconnect, Error, Quantity, Result,
    provider::{
        ConnectRequest, Connection, ConnectionKey, Context, Driver, End, ListenerKey, Readiness,
        SparseClock,
    },
};
use foldhash::HashMap;
use rustix::event::epoll;

use crate::{
    device::{Device, Mail, Mailbox, trouble},
    ffi::{Tag, cm},
    link::{Link, Step, Tools, detach},
    pair::{Label, Purpose},
    queues::Queues,
    request::Request,
};

/// How often a lane that is polled looks at its other sources.
const LOOK_INTERVAL: Duration = Duration::from_micros(100);
/// For how many polls a lane that is polled in a tight loop goes without reading the clock.
const BLIND_POLLS: u32 = 31;
/// Each holds a queue pair, and on siw a thread, for up to the two minutes that TCP tries to connect.
const MOST_ABANDONED: usize = 256;

pub(crate) struct Lane {
    /// By connection key.
    links: Vec<Option<Link>>,
    owners: HashMap<Tag, Owner>,
    /// Closed links that are yet to be drained.
    closed: Vec<ConnectionKey>,
    mail: mpsc::Receiver<Mail>,
    channel: Arc<cm::Channel>,
    /// An epoll set of the three sources.
    poller: OwnedFd,
    /// When the next look is due; `None` for at the next poll.
    next_look: Option<Instant>,
    clock: SparseClock,
    /// The last look left events unread.
    behind: bool,
    /// Its place among the device's lanes.
    index: usize,
    tools: Tools,
}

/// Whose events carry a tag.
enum Owner {
    Link(ConnectionKey),
    Listener {
        key: ListenerKey,
        _id: cm::Id,
    },
    /// A link that the library has finished with, and the connection manager has not.
    Lingering(Box<Link>),
    /// Only an id learns that its device is being removed, so each lane keeps one.
    Sentinel {
        _id: cm::Id,
    },
}

/// The members of the epoll set.
#[derive(Clone, Copy)]
enum Source {
    Completions,
    Async,
    Connections,
}

impl Lane {
    pub(crate) fn open(
        device: &Arc<Device>,
        resolver: Option<Arc<dyn Resolver>>,
        waker: Waker,
    ) -> Result<Self> {
        device.check()?;
        let channel = cm::Channel::new().map_err(|error| Error::os("open rdma_cm", error))?;
        let tag = Tag::fresh();
        let sentinel = Owner::Sentinel { _id: device.bind(&channel, tag, 0)? };
        let poller = epoll::create(epoll::CreateFlags::CLOEXEC)
            .map_err(|errno| Error::os("create an epoll set", errno))?;
        let (sender, mail) = mpsc::channel();
        let tools = Tools {
            queues: Queues::new(device)?,
            chain: Default::default(),
            timers: Default::default(),
            sharers: Default::default(),
            abandoned: 0,
            mailbox: Mailbox(sender, waker),
            resolver,
            device: device.clone(),
        };
        let index = device.lanes().insert(tools.mailbox.clone());
        let lane = Self {
            links: Vec::new(),
            owners: [(tag, sentinel)].into_iter().collect(),
            closed: Vec::new(),
            mail,
            channel,
            poller,
            next_look: None,
            clock: SparseClock::new(BLIND_POLLS, LOOK_INTERVAL),
            behind: false,
            index,
            tools,
        };
        for (source, descriptor) in lane.sources() {
            let data = epoll::EventData::new_u64(source as u64);
            epoll::add(&lane.poller, descriptor, data, epoll::EventFlags::IN)
                .map_err(|errno| Error::os("watch the device", errno))?;
        }
        // A failure from before the lane had its mailbox would never reach it.
        device.check().map(|()| lane)
    }

    fn sources(&self) -> [(Source, BorrowedFd<'_>); 3] {
        [
            (Source::Completions, self.tools.queues.as_fd()),
            (Source::Async, self.tools.device.context.as_fd()),
            (Source::Connections, self.channel.as_fd()),
        ]
    }

    fn add(&mut self, key: ConnectionKey, link: Link) {
        let index = key.0 as usize;
        self.links.resize_with(self.links.len().max(index + 1), || None);
        self.owners.insert(link.tag, Owner::Link(key));
        self.links[index] = Some(link);
    }

    /// Takes a link one step on, and closes it if that fails. [`drain`](Self::drain) must follow.
    #[inline]
    fn step(
        &mut self,
        context: &mut Context,
        key: ConnectionKey,
        step: impl FnOnce(&mut Link, &mut Tools, &mut Connection<'_>) -> Step,
    ) {
        if let Some(Some(link)) = self.links.get_mut(key.0 as usize)
            && let Some(mut connection) = context.connection(key)
            && let Err(reason) = step(link, &mut self.tools, &mut connection)
            && link.close(&mut self.tools, &mut connection, reason)
        {
            self.closed.push(key);
        }
    }

    /// Takes a batch of completions from each queue, and acts on them. Returns whether there were any.
    #[inline]
    fn reap(&mut self, context: &mut Context) -> bool {
        if let Err(error) = self.tools.queues.poll() {
            self.give_up(context, &error);
        }
        let mut count = 0;
        while let Some(completion) = self.tools.queues.taken.get(count) {
            count += 1;
            let label = Label::unpack(completion.wr_id);
            let key = match label.purpose {
                Purpose::Shared => self.tools.sharers.get(&completion.qp_number).copied(),
                _ => Some(label.key),
            };
            key.into_iter().for_each(|key| {
                self.step(context, key, |link, tools, connection| {
                    link.on_completion(tools, connection, (label, &completion))
                });
            });
        }
        self.tools.queues.taken.clear();
        count > 0
    }

    /// Gives the closed links back to the library.
    #[inline]
    fn drain(&mut self, context: &mut Context) {
        while !self.closed.is_empty() {
            self.drain_batch(context);
        }
    }

    /// Some drivers discard a queue pair's completions when it is destroyed, and others add its last
    /// ones then, so the queues are emptied on both sides of that. Emptying ends, because nothing
    /// can be posted until the library has the lane back.
    #[cold]
    fn drain_batch(&mut self, context: &mut Context) {
        while self.reap(context) {}
        let batch = mem::take(&mut self.closed);
        for key in &batch {
            let link = self.links[key.0 as usize].as_mut();
            let pair =
                link.filter(|it| !it.is_stuck(&self.tools.device)).and_then(|it| it.pair.as_mut());
            pair.into_iter().for_each(|pair| pair.destroy_qp());
        }
        while self.reap(context) {}
        for key in batch {
            let (Some(mut link), Some(connection)) =
                (self.links[key.0 as usize].take(), context.connection(key))
            else {
                continue;
            };
            if link.lingers(&mut self.tools, connection.settings().disconnect_timeout) {
                self.owners.insert(link.tag, Owner::Lingering(Box::new(link)));
            } else {
                self.owners.remove(&link.tag);
                link.destroy(&mut self.tools);
            }
            connection.drained();
        }
    }

    /// Moves the channel's events to the mailbox. If a listener went with requests unread, the kernel
    /// would reject them as if the consumer had.
    fn defer_events(&self) {
        while let Ok(Some(event)) = self.channel.next_event() {
            self.tools.mailbox.send(Mail::Deferred(event));
        }
    }

    /// Stops and destroys every link and listener, without waiting for any peer.
    fn release_all(&mut self) {
        let lingering = self.owners.drain().filter_map(|(_, owner)| match owner {
            Owner::Lingering(link) => Some(*link),
            _ => None,
        });
        let links = self.links.drain(..).flatten().chain(lingering);
        let stuck = links.filter_map(|mut link| {
            link.stop();
            link.is_stuck(&self.tools.device).then_some(link)
        });
        let stuck: Vec<_> = stuck.collect();
        if !stuck.is_empty() {
            // Without a thread they are dropped here, which is slow but right.
            _ = detach("dapl-close", move || drop(stuck));
        }
    }

    #[inline]
    fn is_time_to_look(&mut self) -> bool {
        self.next_look.is_none_or(|due| self.clock.read().is_some_and(|now| now >= due))
    }
}

fn port(qualifier: u64, min: u64) -> Result<u16> {
    let refusal = Error::OutOfRange {
        what: Quantity::Qualifier,
        asked: qualifier,
        min,
        max: u16::MAX.into(),
    };
    u16::try_from(qualifier).ok().filter(|_| qualifier >= min).ok_or(refusal)
}

impl Driver for Lane {
    fn descriptor(&self) -> Option<BorrowedFd<'_>> {
        Some(self.poller.as_fd())
    }

    fn listen(&mut self, listener: ListenerKey, qualifier: u64) -> Result<u64> {
        let tag = Tag::fresh();
        let id = self.tools.device.bind(&self.channel, tag, port(qualifier, 0)?)?;
        let qualifier = id.port().into();
        id.listen().map_err(|error| match error.kind() {
            // On iWARP, by a TCP socket.
            io::ErrorKind::AddrInUse => Error::QualifierInUse(qualifier),
            _ => Error::os("listen", error),
        })?;
        self.owners.insert(tag, Owner::Listener { key: listener, _id: id });
        Ok(qualifier)
    }

    fn unlisten(&mut self, listener: ListenerKey) {
        self.defer_events();
        self.owners
            .retain(|_, owner| !matches!(owner, Owner::Listener { key, .. } if *key == listener));
    }

    fn connect(
        &mut self,
        context: &mut Context,
        key: ConnectionKey,
        (address, qualifier): (Address, u64),
        private_data: &[u8],
    ) -> Result<()> {
        let (peer, device) = (address.with_port(port(qualifier, 1)?), &self.tools.device);
        let invalid =
            |reason| Err(Error::InvalidAddress { address: address.to_string().into(), reason });
        if peer.is_ipv4() != device.info.address.ip().is_ipv4() {
            return invalid(
                "the adapter's address is of the other IP version: open verbs:ADDRESS with one of this",
            );
        }
        if peer.ip().is_unspecified() || peer.ip().is_multicast() {
            return invalid("it names no single host");
        }
        if self.tools.abandoned >= MOST_ABANDONED {
            return Err(trouble(format!(
                "the kernel is still trying {MOST_ABANDONED} connects that were given up: \
                 wait for them to fail, and use a longer connect timeout"
            )));
        }
        let tag = Tag::fresh();
        self.add(key, Link::new(device.bind(&self.channel, tag, 0)?, (key, tag), peer));
        self.step(context, key, |link, tools, connection| {
            link.connect(tools, connection, private_data)
        });
        self.drain(context);
        Ok(())
    }

    fn accept(
        &mut self,
        context: &mut Context,
        key: ConnectionKey,
        request: Box<dyn ConnectRequest>,
        private_data: &[u8],
    ) {
        let tag = Tag::fresh();
        let adopted = self.tools.device.check().and_then(|()| {
            let request = (request as Box<dyn Any>).downcast::<Request>();
            request
                .map_err(|_| Error::Provider("it was given a foreign request"))?
                .assign(&self.channel, tag)
        });
        match adopted {
            Ok((id, peer, reads)) => {
                self.add(key, Link::new(id, (key, tag), peer));
                self.step(context, key, |link, tools, connection| {
                    link.accept(tools, connection, (reads, private_data))
                });
                self.drain(context);
            }
            Err(cause) => context.connection(key).into_iter().for_each(|mut connection| {
                connection.end(End::Broken(cause.clone()));
                connection.drained();
            }),
        }
    }

    #[inline]
    fn doorbell(&mut self, context: &mut Context, key: ConnectionKey) {
        self.step(context, key, Link::post);
        self.drain(context);
    }

    fn disconnect(&mut self, context: &mut Context, key: ConnectionKey, how: Disconnect) {
        self.step(context, key, |link, tools, connection| link.disconnect(tools, connection, how));
        self.drain(context);
    }

    fn poll(&mut self, context: &mut Context) -> bool {
        let mut active = self.reap(context) | self.read_mail(context);
        if self.is_time_to_look() {
            active |= self.look(context);
        }
        self.drain(context);
        active
    }

    fn arm(&mut self) -> Readiness {
        self.next_look = None;
        // If the queues have failed, the next poll says so.
        match self.tools.queues.arm() {
            Ok(true) if !self.behind => {
                Readiness::Idle(self.tools.timers.first().map(|timer| timer.0))
            }
            _ => Readiness::Busy,
        }
    }
}

impl Drop for Lane {
    fn drop(&mut self) {
        self.tools.device.lanes().remove(self.index);
        self.defer_events();
        for mail in self.mail.try_iter() {
            if let Mail::Deferred(cm::Event { request: Some(id), .. }) = mail {
                _ = id.refuse();
            }
        }
        self.release_all();
    }
}
