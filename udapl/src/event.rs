//! Turns the events of a queue into DAT's, as they are taken.
//!
//! Some of DAT's events have no counterpart, or need more than a cookie to describe them. Each of
//! those has a *note* with its EVD, and what goes through the queue is the note's key.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering::Relaxed},
};

use dapl::{AsyncEvent, AsyncKind, Completion, Fault, OperationKind, Outcome, Status};
use parking_lot::Mutex;
use slab::Slab;

use crate::{
    abi::*,
    cr::Request,
    ep::Ep,
    evd::Evd,
    failure::{Failure, Result},
    handle::Handle,
    ia::Opened,
    lmr::{self, Use},
    object::{Kind, Object},
};

/// The top half of a cookie that is a note's key. A consumer's cookie that looks like one is put
/// in a note as well, so every value gets through.
const MARK: u64 = 0xDA7E_5CA9 << 32;

pub(crate) enum Note {
    Connection {
        ep: Handle,
        number: u32,
        private_data: Box<[u8]>,
    },
    Request(Request),
    /// The notice that an endpoint has taken its last shared buffer.
    Drained(Handle),
    /// A completion that the endpoint made itself, with one of its slots.
    Local {
        end: LocalEnd,
        _slot: Arc<()>,
    },
    Post(Posted),
}

pub(crate) enum LocalEnd {
    /// With the type of its event, if that is an extension's.
    Flushed(DtoCompletion, Option<u32>),
    Bind(BindCompletion),
}

/// What a completion does not say about its post.
pub(crate) struct Posted {
    pub(crate) cookie: u64,
    pub(crate) has_immediate: bool,
    /// Where an atomic's result goes, and the zone that it must be in.
    pub(crate) result: Option<(LmrTriplet, Handle)>,
    /// The consumer suppressed its success, which is queued all the same for this note's sake.
    pub(crate) hidden: bool,
}

pub(crate) struct Notes {
    /// `None` once the EVD is freed.
    kept: Mutex<Option<Slab<Note>>>,
    may_hide: AtomicBool,
}

impl Notes {
    pub(crate) fn new(may_hide: bool) -> Self {
        Self { kept: Mutex::new(Some(Slab::new())), may_hide: may_hide.into() }
    }

    #[inline]
    pub(crate) fn is_key(cookie: u64) -> bool {
        cookie >> 32 == MARK >> 32
    }

    /// Whether it may have an event that is taken without being shown.
    #[inline]
    pub(crate) fn may_hide(&self) -> bool {
        self.may_hide.load(Relaxed)
    }

    pub(crate) fn keep(&self, note: Note) -> Result<u64> {
        if let Note::Post(Posted { hidden: true, .. }) = note {
            self.may_hide.store(true, Relaxed);
        }
        let mut kept = self.kept.lock();
        Ok(MARK | kept.as_mut().ok_or(Failure::bare(ABORT))?.insert(note) as u64)
    }

    pub(crate) fn take(&self, key: u64) -> Option<Note> {
        self.kept.lock().as_mut()?.try_remove((key ^ MARK) as usize)
    }

    /// The note of a completion, if its cookie is a key. Only writes and atomics have notes.
    #[inline]
    pub(crate) fn take_for(&self, done: &Completion) -> Option<Posted> {
        let noted = Self::is_key(done.cookie()) && may_have_note(done.kind());
        match noted.then(|| self.take(done.cookie()))?? {
            Note::Post(posted) => Some(posted),
            _ => None,
        }
    }

    pub(crate) fn close(&self) {
        // Dropped outside the lock: a request that is dropped changes its endpoint.
        let _notes = self.kept.lock().take();
    }
}

#[inline]
pub(crate) fn may_have_note(kind: OperationKind) -> bool {
    matches!(kind, OperationKind::Write | OperationKind::FetchAdd | OperationKind::CompareSwap)
}

impl Object<Evd> {
    /// Queues `note` behind the events that are there, however many they are.
    pub(crate) fn announce(&self, note: Note) {
        let Ok(key) = self.notes.keep(note) else { return };
        // An endpoint that is dropped unconnected gives one event, with its token. A software event
        // would be refused by a full queue, and could not be told from the consumer's own.
        if self.ia.adapter.endpoint(&self.queue).token(key).build().is_err() {
            self.notes.take(key);
        }
    }

    /// The DAT event for `taken`, unless the consumer is not to see it.
    pub(crate) fn translate(&self, taken: dapl::Event) -> Option<Event> {
        let (number, data) = match taken {
            dapl::Event::Completion(done) => return self.completion(done),
            dapl::Event::Software(value) => {
                (SOFTWARE_EVENT, EventData { software: [value, 0, 0, 0, 0] })
            }
            dapl::Event::Async(event) => async_error(&event)?,
            dapl::Event::Connection(carrier) => match self.notes.take(carrier.token())? {
                Note::Local { end: LocalEnd::Flushed(dto, extension), .. } => {
                    return Some(self.dto_event(dto, extension, 0));
                }
                Note::Local { end: LocalEnd::Bind(bind), .. } => {
                    (RMR_BIND_COMPLETION_EVENT, EventData { bind })
                }
                Note::Drained(dat_handle) => {
                    let error = AsyncError { dat_handle, reason: EP_OTHER_ERROR };
                    (ASYNC_ERROR_EP_BROKEN, EventData { error })
                }
                Note::Connection { ep, number, private_data } => {
                    (number, EventData { connection: Ep::describe_change(ep, private_data) })
                }
                Note::Request(request) => {
                    (CONNECTION_REQUEST_EVENT, EventData { request: request.deliver().ok()? })
                }
                Note::Post(_) => return None,
            },
            _ => return None,
        };
        Some(self.event(number, data))
    }

    #[inline]
    fn event(&self, event_number: u32, event_data: EventData) -> Event {
        let event_extension_data =
            ExtensionData { r#type: 0, status: 0, val: 0, remote_ah: [0; _], context: 0 };
        Event { event_number, evd_handle: self.handle, event_data, event_extension_data }
    }

    fn completion(&self, done: Completion) -> Option<Event> {
        let (posted, immediate) = (self.notes.take_for(&done), done.immediate());
        let has_immediate =
            immediate.is_some() || posted.as_ref().is_some_and(|it| it.has_immediate);
        let (operation, extension) = operation(done.kind(), has_immediate);
        let mut dto = DtoCompletion {
            ep_handle: Handle::from_token(done.token()),
            user_cookie: posted.as_ref().map_or(done.cookie(), |posted| posted.cookie),
            status: status(done.status()),
            transfered_length: done.transferred() as u32,
            operation,
            rmr_context: 0,
        };
        if let Some(Posted { result: Some((segment, pz)), .. }) = posted
            && let Outcome::Fetched(value) = done.outcome()
        {
            match lmr::buffer(&segment, pz, Use::Written) {
                Ok(mut word) => word.copy_from_slice(&value.to_ne_bytes()),
                Err(_) => dto.status = DTO_ERR_LOCAL_PROTECTION,
            }
        }
        if posted.is_some_and(|posted| posted.hidden) && dto.status == DTO_SUCCESS {
            return None;
        }
        Some(self.dto_event(dto, extension, immediate.unwrap_or(0)))
    }

    fn dto_event(&self, dto: DtoCompletion, extension: Option<u32>, immediate: u32) -> Event {
        let mut event = self.event(DTO_COMPLETION_EVENT, EventData { dto });
        if let Some(extension) = extension {
            event.event_number = IB_DTO_EVENT;
            let data = &mut event.event_extension_data;
            data.status = if dto.status == DTO_SUCCESS { OP_SUCCESS } else { IB_OP_ERR };
            (data.r#type, data.val) = (extension, immediate);
        }
        event
    }
}

/// DAT's number for an operation, and the type of its event if it is an extension's.
pub(crate) fn operation(kind: OperationKind, has_immediate: bool) -> (u32, Option<u32>) {
    match kind {
        OperationKind::Receive if has_immediate => {
            (IB_DTO_RECV_IMMED, Some(IB_RDMA_WRITE_IMMED_DATA))
        }
        OperationKind::Write if has_immediate => {
            (IB_DTO_RDMA_WRITE_IMMED, Some(IB_RDMA_WRITE_IMMED))
        }
        OperationKind::FetchAdd => (IB_DTO_FETCH_ADD, Some(IB_FETCH_AND_ADD)),
        OperationKind::CompareSwap => (IB_DTO_CMP_SWAP, Some(IB_CMP_AND_SWAP)),
        OperationKind::Receive => (DTO_RECEIVE, None),
        OperationKind::Write => (DTO_RDMA_WRITE, None),
        OperationKind::Read => (DTO_RDMA_READ, None),
        _ => (DTO_SEND, None),
    }
}

fn status(status: Status) -> u32 {
    match status {
        Status::Success => DTO_SUCCESS,
        Status::Flushed => DTO_ERR_FLUSHED,
        Status::Failed(Fault::MessageTooLong) => DTO_ERR_LOCAL_LENGTH,
        Status::Failed(Fault::LocalProtection) => DTO_ERR_LOCAL_PROTECTION,
        Status::Failed(Fault::LocalOperation) => DTO_ERR_LOCAL_EP,
        Status::Failed(Fault::RemoteAccess) => DTO_ERR_REMOTE_ACCESS,
        Status::Failed(Fault::RemoteOperation) => DTO_ERR_REMOTE_RESPONDER,
        Status::Failed(Fault::ReceiverNotReady) => DTO_ERR_RECEIVER_NOT_READY,
        Status::Failed(Fault::BadResponse) => DTO_ERR_BAD_RESPONSE,
        Status::Failed(_) => DTO_ERR_TRANSPORT,
    }
}

/// DAT's async events are all errors, and programs give up on them. So mere news has none.
fn async_error(event: &AsyncEvent) -> Option<(u32, EventData)> {
    use AsyncKind::*;
    let subject = Handle::from_token(event.token());
    let ia = Opened::get(subject).ok().map(|opened| opened.ia.consumer_handle());
    let (number, reason) = match event.kind() {
        LowWatermark => (ASYNC_ERROR_PROVIDER_INTERNAL_ERROR, SRQ_LOW_WATERMARK_EVENT),
        DeviceFailed | PortDown | QueueFailed | AccessViolation | InvalidRequest => match ia {
            _ if event.endpoint().is_some() => (ASYNC_ERROR_EP_BROKEN, EP_OTHER_ERROR),
            Some(_) if event.kind() == DeviceFailed => {
                (ASYNC_ERROR_IA_CATASTROPHIC, IA_CATASTROPHIC_ERROR)
            }
            Some(_) => (ASYNC_ERROR_PROVIDER_INTERNAL_ERROR, IA_OTHER_ERROR),
            None => (ASYNC_ERROR_PROVIDER_INTERNAL_ERROR, SRQ_OTHER_ERROR),
        },
        _ => return None,
    };
    Some((number, EventData { error: AsyncError { dat_handle: ia.unwrap_or(subject), reason } }))
}
