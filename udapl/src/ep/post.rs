//! Posting to an endpoint.

use std::sync::Arc;

use dapl::{
    Buffers, Disconnect, Endpoint, Error, Flags, OperationKind, Post, RemoteRegion, StreamKind,
};
use smallvec::SmallVec;

use super::{Config, Ep, Phase, State};
use crate::{
    abi::*,
    boundary::In,
    evd::Mode,
    event::{self, LocalEnd, Note, Notes, Posted},
    failure::{Failure, Result, at_least},
    handle::Handle,
    lmr::{self, Lmr, Use},
    object::{Kind, Object},
};

pub(crate) const COMPLETION_FLAGS: u32 = COMPLETION_SUPPRESS_FLAG
    | COMPLETION_SOLICITED_WAIT_FLAG
    | COMPLETION_UNSIGNALLED_FLAG
    | COMPLETION_BARRIER_FENCE_FLAG
    | COMPLETION_EVD_THRESHOLD_FLAG;
const WORD: u32 = size_of::<u64>() as u32;

/// What to do with a post's segments.
#[derive(Clone, Copy)]
pub(crate) enum Action {
    Send,
    Receive,
    Write { target: RmrTriplet, immediate: Option<u32> },
    Read { source: RmrTriplet },
    FetchAdd { word: RmrTriplet, addend: u64 },
    CompareSwap { word: RmrTriplet, expected: u64, new: u64 },
}

impl Action {
    #[inline]
    fn kind(self) -> OperationKind {
        match self {
            Self::Send => OperationKind::Send,
            Self::Receive => OperationKind::Receive,
            Self::Write { .. } => OperationKind::Write,
            Self::Read { .. } => OperationKind::Read,
            Self::FetchAdd { .. } => OperationKind::FetchAdd,
            Self::CompareSwap { .. } => OperationKind::CompareSwap,
        }
    }

    #[inline]
    fn stream(self) -> StreamKind {
        if let Self::Receive = self { StreamKind::Receives } else { StreamKind::Requests }
    }

    fn has_immediate(self) -> bool {
        matches!(self, Self::Write { immediate: Some(_), .. })
    }

    /// The post, and for an atomic the word that takes its result.
    #[inline]
    fn prepare(self, segments: &[LmrTriplet], pz: Handle) -> Result<(Post, Option<LmrTriplet>)> {
        let source = || lmr::buffers(segments, pz, Use::Read);
        let sink = || lmr::buffers(segments, pz, Use::Written);
        let result = || match segments {
            [result] if result.segment_length >= WORD => {
                Lmr::find(result, pz, Use::Written)?;
                Ok(Some(LmrTriplet { segment_length: WORD, ..*result }))
            }
            _ => Err(Failure::bare(LENGTH_ERROR)),
        };
        let remote = |it: RmrTriplet| {
            RemoteRegion::from_raw(it.virtual_address, it.rmr_context, it.segment_length.into())
        };
        Ok(match self {
            Self::Send => (Post::send(source()?), None),
            Self::Receive => (Post::recv(sink()?), None),
            Self::Write { target, immediate: None } => {
                (Post::write(source()?, remote(target)), None)
            }
            Self::Write { target, immediate: Some(immediate) } => {
                (Post::write_immediate(source()?, remote(target), immediate), None)
            }
            Self::Read { source } => (Post::read(sink()?, remote(source)), None),
            Self::FetchAdd { word, addend } => (Post::fetch_add(remote(word), addend), result()?),
            Self::CompareSwap { word, expected, new } => {
                (Post::compare_swap(remote(word), expected, new), result()?)
            }
        })
    }
}

/// A post that the endpoint itself keeps.
pub(super) struct Waiting {
    action: Action,
    segments: SmallVec<[LmrTriplet; 1]>,
    cookie: u64,
    flags: Flags,
    /// The current attempt has it too.
    handed_over: bool,
}

impl Waiting {
    pub(super) fn stream(&self) -> StreamKind {
        self.action.stream()
    }

    pub(super) fn is_handed_over(&self) -> bool {
        self.handed_over
    }

    /// Whether an endpoint with `config` would have accepted it.
    pub(super) fn fits(&self, config: &Config) -> bool {
        self.segments.len() <= config.segments() && config.allows(self.flags, self.stream())
    }
}

impl Config {
    #[inline]
    fn allows(&self, flags: Flags, stream: StreamKind) -> bool {
        !flags.contains(Flags::UNSIGNALLED) || self.mode(stream) == Mode::Unsignalled
    }

    /// The flags of a post, if they are known and this endpoint allows them.
    #[inline]
    fn flags(&self, bits: u32, stream: StreamKind) -> Result<Flags> {
        let mut flags = Flags::empty();
        flags.set(Flags::SUPPRESS, bits & COMPLETION_SUPPRESS_FLAG != 0);
        flags.set(Flags::SOLICITED, bits & COMPLETION_SOLICITED_WAIT_FLAG != 0);
        flags.set(Flags::UNSIGNALLED, bits & COMPLETION_UNSIGNALLED_FLAG != 0);
        flags.set(Flags::FENCE, bits & COMPLETION_BARRIER_FENCE_FLAG != 0);
        let valid = bits & !COMPLETION_FLAGS == 0 && self.allows(flags, stream);
        valid.then_some(flags).ok_or(Failure::bare(INVALID_PARAMETER))
    }
}

impl State {
    /// Gives a new attempt the receives that were posted before it.
    pub(super) fn hand_receives_to(&mut self, connection: &Endpoint) -> Result {
        for post in &mut self.waiting {
            // If its LMR has gone since, no message fits it, and the memory is left alone.
            let buffers = lmr::buffers(&post.segments, self.config.pz_handle(), Use::Written);
            let receive = Post::recv(buffers.unwrap_or_else(|_| Buffers::new()));
            connection.post(receive.cookie(post.cookie).flags(post.flags))?;
            post.handed_over = true;
        }
        Ok(())
    }

    #[inline]
    fn check_takes_requests(&self) -> Result {
        match self.phase {
            Phase::Connected | Phase::Disconnected | Phase::Disconnecting(Disconnect::Abrupt) => {
                Ok(())
            }
            other => Err(other.refusal()),
        }
    }

    /// Refuses a post that the endpoint would keep or announce itself, if it has too many.
    fn check_room(&self, stream: StreamKind) -> Result {
        let depth = |stream| self.config.depth(stream);
        let waiting = || self.waiting.iter().filter(|post| post.stream() == stream).count();
        let announced = Arc::strong_count(&self.slots) - 1;
        let room = (self.waiting.len() < depth(stream) || waiting() < depth(stream))
            && announced < depth(StreamKind::Receives) + depth(StreamKind::Requests);
        room.then_some(()).ok_or(Failure::resources(RESOURCE_CREDITS))
    }

    /// Returns false if there is no connection, or it has stopped taking posts.
    #[inline]
    fn submit(&self, post: Post, note: Option<Posted>, cookie: u64) -> Result<bool> {
        let Some(connection) = &self.connection else { return Ok(false) };
        let notes = self.config.request_evd.as_ref().map(|evd| &evd.notes);
        let key = notes.zip(note).map(|(notes, note)| notes.keep(Note::Post(note))).transpose()?;
        let Err(refused) = connection.post(post.cookie(key.unwrap_or(cookie))) else {
            return Ok(true);
        };
        notes.zip(key).map(|(notes, key)| notes.take(key));
        match refused.error() {
            Error::WrongState(_) => Ok(false),
            _ => Err(refused.into()),
        }
    }

    fn announce(&self, stream: StreamKind, end: LocalEnd) {
        if let Some(evd) = self.config.evd(stream) {
            evd.announce(Note::Local { end, _slot: self.slots.clone() });
        }
    }
}

impl Object<Ep> {
    #[inline]
    pub(crate) fn post(
        &self,
        action: Action,
        count: i32,
        segments: In<LmrTriplet>,
        cookie: u64,
        flags: u32,
    ) -> Result {
        let (mut state, stream) = (self.lock()?, action.stream());
        let config = &state.config;
        if at_least(0, count, 2)? > config.segments() {
            return Err(Failure::argument(2));
        }
        let (segments, mut flags) = (segments.array(count, 2)?, config.flags(flags, stream)?);
        match stream {
            StreamKind::Receives if config.srq.is_some() => {
                return Err(Failure::state(INVALID_STATE_SRQ_IN_USE));
            }
            StreamKind::Receives => {}
            _ => state.check_takes_requests()?,
        }
        let (post, result) = action.prepare(segments, config.pz_handle())?;
        if result.is_some() && config.request_evd.is_none() {
            return Err(Failure::state(INVALID_STATE_EP_EVD_REQUEST));
        }

        let (suppressed, has_immediate) = (flags.contains(Flags::SUPPRESS), action.has_immediate());
        let ambiguous = Notes::is_key(cookie) && event::may_have_note(action.kind());
        let note = (result.is_some() || ambiguous || (has_immediate && !suppressed)).then(|| {
            // A note is dropped when its completion is taken, so there must be one.
            flags.remove(Flags::SUPPRESS);
            let result = result.map(|result| (result, config.pz_handle()));
            Posted { cookie, has_immediate, result, hidden: suppressed }
        });
        if !state.established {
            state.check_room(stream)?;
        }
        let handed_over = state.submit(post.flags(flags), note, cookie)?;
        if handed_over && state.established {
            return Ok(());
        }
        if state.established {
            state.check_room(stream)?;
        }
        state.waiting.push(Waiting {
            action,
            segments: segments.into(),
            cookie,
            flags,
            handed_over,
        });
        if state.phase == Phase::Disconnected {
            self.flush(&mut state);
        }
        Ok(())
    }

    /// Completes every post that the endpoint has kept, as flushed.
    pub(super) fn flush(&self, state: &mut State) {
        for Waiting { action, cookie, .. } in std::mem::take(&mut state.waiting) {
            let (operation, extension) = event::operation(action.kind(), action.has_immediate());
            let dto = DtoCompletion {
                ep_handle: self.handle,
                user_cookie: cookie,
                status: DTO_ERR_FLUSHED,
                transfered_length: 0,
                operation,
                rmr_context: 0,
            };
            state.announce(action.stream(), LocalEnd::Flushed(dto, extension));
        }
    }

    /// Calls `bind` unless the connection is over, and reports either way. `pz` is the RMR's zone.
    pub(crate) fn post_bind(
        &self,
        rmr: Handle,
        pz: Handle,
        cookie: u64,
        flags: u32,
        bind: impl FnOnce(),
    ) -> Result {
        let state = self.lock()?;
        let flags = state.config.flags(flags, StreamKind::Requests)?;
        if state.config.pz_handle() != pz {
            return Err(Failure::bare(PROTECTION_VIOLATION));
        }
        if state.config.request_evd.as_ref().is_some_and(|evd| evd.flags & EVD_RMR_BIND_FLAG == 0) {
            return Err(Failure::state(INVALID_STATE_EP_EVD_REQUEST));
        }
        state.check_takes_requests()?;
        state.check_room(StreamKind::Requests)?;
        let bound = (state.phase == Phase::Connected).then(bind).is_some();
        if !bound || !flags.contains(Flags::SUPPRESS) {
            let status = if bound { RMR_BIND_SUCCESS } else { RMR_BIND_FAILURE };
            let bind = BindCompletion { rmr_handle: rmr, user_cookie: cookie, status };
            state.announce(StreamKind::Requests, LocalEnd::Bind(bind));
        }
        Ok(())
    }
}

pub(crate) fn post_send(
    ep: Handle,
    count: i32,
    segments: In<LmrTriplet>,
    cookie: u64,
    flags: u32,
) -> Result {
    Ep::get(ep)?.post(Action::Send, count, segments, cookie, flags)
}

pub(crate) fn post_recv(
    ep: Handle,
    count: i32,
    segments: In<LmrTriplet>,
    cookie: u64,
    flags: u32,
) -> Result {
    Ep::get(ep)?.post(Action::Receive, count, segments, cookie, flags)
}

pub(crate) fn post_rdma_read(
    ep: Handle,
    count: i32,
    segments: In<LmrTriplet>,
    cookie: u64,
    source: In<RmrTriplet>,
    flags: u32,
) -> Result {
    Ep::get(ep)?.post(Action::Read { source: source.required(5)? }, count, segments, cookie, flags)
}

pub(crate) fn post_rdma_write(
    ep: Handle,
    count: i32,
    segments: In<LmrTriplet>,
    cookie: u64,
    target: In<RmrTriplet>,
    flags: u32,
) -> Result {
    let (ep, target) = (Ep::get(ep)?, target.required(5)?);
    ep.post(Action::Write { target, immediate: None }, count, segments, cookie, flags)
}

/// A peer cannot invalidate a key, so this is only ever a plain send.
pub(crate) fn post_send_with_invalidate(
    ep: Handle,
    count: i32,
    segments: In<LmrTriplet>,
    cookie: u64,
    flags: u32,
    invalidate: u32,
    _key: u32,
) -> Result {
    match invalidate {
        0 => post_send(ep, count, segments, cookie, flags),
        _ => Ep::get(ep).and(Err(Failure::UNSUPPORTED)),
    }
}

/// Only an LMR can take a read. The other arguments are not looked at.
pub(crate) fn post_rdma_read_to_rmr(ep: Handle) -> Result {
    Ep::get(ep).and(Err(Failure::UNSUPPORTED))
}
