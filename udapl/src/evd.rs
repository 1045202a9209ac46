//! Event dispatchers.

use std::{
    collections::BTreeSet,
    mem,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::{Duration, Instant},
};

use dapl::{Endpoint, Error, Quantity};
use parking_lot::Mutex;

use crate::{
    abi::*,
    boundary::{In, Out, write_software_event},
    cno::Cno,
    event::Notes,
    failure::{Failure, Result, at_least, count},
    handle::Handle,
    ia::Ia,
    object::{Any, Held, Kind, Object, handle_of, table},
};

#[repr(C)] // What a post and a dequeue read comes first.
pub(crate) struct Evd {
    pub(crate) queue: dapl::Evd,
    pub(crate) flags: u32,
    pub(crate) notes: Notes,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    cno: Option<Held<Cno>>,
    disabled: bool,
    unwaitable: bool,
    /// How many completion streams feed it, and the mode that they share.
    streams: usize,
    mode: Mode,
    /// The numbers of the accepts whose outcome it has yet to hear.
    accepts: BTreeSet<u64>,
    /// An endpoint that never connects. Its streams make a waiter drive the adapter, which the
    /// events that come by way of the relay would not.
    anchor: Option<Endpoint>,
}

/// Which completions of a stream wake a waiter.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(crate) enum Mode {
    #[default]
    Threshold,
    Unsignalled,
    Solicited,
}

impl Kind for Evd {
    const INVALID: u32 = INVALID_HANDLE1;
    table!(Evd);

    fn handle_type(&self) -> u32 {
        HANDLE_TYPE_EVD
    }

    fn release(evd: &Object<Self>) {
        evd.queue.abort();
        evd.notes.close();
        let mut state = evd.state.lock();
        let _gone = (state.cno.take(), state.anchor.take());
    }
}

impl Evd {
    pub(crate) fn create(ia: &Arc<Ia>, len: usize, flags: u32) -> Result<Arc<Object<Self>>> {
        let queue = dapl::Evd::try_new(len).map_err(|_| Failure::resources(RESOURCE_TEVD))?;
        let relayed = flags & (EVD_CR_FLAG | EVD_CONNECTION_FLAG) != 0;
        let anchor = relayed.then(|| ia.adapter.endpoint(&queue).build()).transpose()?;
        let state = Mutex::new(State { anchor, ..State::default() });
        let notes = Notes::new(flags & EVD_ASYNC_FLAG != 0);
        Object::create(ia, |_, _| Ok(Self { queue, flags, notes, state }))
    }

    pub(crate) fn has_accept_before(&self, number: u64) -> bool {
        self.state.lock().accepts.first().is_some_and(|&oldest| oldest < number)
    }

    /// Holds the EVD if it takes the streams of `flag`. If not, `invalid` is the subtype.
    pub(crate) fn hold(handle: Handle, flag: u32, invalid: u32) -> Result<Held<Self>> {
        let evd = Self::get(handle).ok().filter(|evd| evd.flags & flag != 0);
        evd.and_then(|evd| evd.hold().ok()).ok_or(Failure::handle(invalid))
    }
}

impl Object<Evd> {
    fn link(&self, cno: Handle) -> Result {
        let cno = cno.non_null().map(|cno| Cno::get_in(&self.ia, cno)?.hold()).transpose()?;
        let mut state = self.state.lock();
        if let Some(cno) = &cno {
            cno.set.insert(&self.queue, self.handle.token())?;
            cno.set.set_enabled(&self.queue, !state.disabled);
        } else if let Some(old) = &state.cno {
            old.set.remove(&self.queue);
        }
        state.cno = cno;
        Ok(())
    }

    fn set_disabled(&self, disabled: bool) {
        let mut state = self.state.lock();
        state.disabled = disabled;
        state.cno.iter().for_each(|cno| _ = cno.set.set_enabled(&self.queue, !disabled));
    }

    fn set_unwaitable(&self, unwaitable: bool) {
        let mut state = self.state.lock();
        state.unwaitable = unwaitable;
        self.queue.set_unwaitable(unwaitable);
    }

    /// The first event from `taken` on that the consumer is to see.
    #[inline(never)]
    fn first_shown(&self, mut taken: dapl::Result<Option<dapl::Event>>) -> Result<Event> {
        loop {
            match self.translate(taken?.ok_or(Failure::EMPTY)?) {
                Some(event) => return Ok(event),
                None => taken = self.queue.dequeue(),
            }
        }
    }

    #[cold]
    fn refusal(&self, error: Error, more: &mut i32) -> Failure {
        *more = count(self.queue.len());
        match error {
            Error::OutOfRange { what: Quantity::Threshold, .. } => Failure::argument(3),
            Error::InvalidArgument(_) => Failure::state(INVALID_STATE_EVD_CONFIG_NOTIFY),
            other => other.into(),
        }
    }
}

/// A completion stream's agreement with the others on its EVD.
pub(crate) struct Agreement(Arc<Object<Evd>>);

impl Agreement {
    pub(crate) fn new(evd: &Arc<Object<Evd>>, mode: Mode) -> Option<Self> {
        let mut state = evd.state.lock();
        let mixed = evd.flags & !(EVD_DTO_FLAG | EVD_RMR_BIND_FLAG) != 0;
        if (mixed && mode != Mode::Threshold) || (state.streams > 0 && state.mode != mode) {
            return None;
        }
        (state.streams, state.mode) = (state.streams + 1, mode);
        Some(Self(evd.clone()))
    }
}

impl Drop for Agreement {
    fn drop(&mut self) {
        let mut state = self.0.state.lock();
        state.streams -= 1;
        if state.streams == 0 {
            state.mode = Mode::default();
        }
    }
}

/// An accept that is under way, numbered in the order that they began.
pub(crate) struct Accept(Arc<Object<Evd>>, u64);

impl Accept {
    pub(crate) fn next_number() -> u64 {
        static ISSUED: AtomicU64 = AtomicU64::new(0);
        ISSUED.fetch_add(1, Relaxed)
    }

    pub(crate) fn begin(evd: &Arc<Object<Evd>>) -> Self {
        let number = Self::next_number();
        evd.state.lock().accepts.insert(number);
        Self(evd.clone(), number)
    }
}

impl Drop for Accept {
    fn drop(&mut self) {
        self.0.state.lock().accepts.remove(&self.1);
    }
}

/// A timeout from C. `None` is for ever.
#[inline]
pub(crate) fn duration(timeout: u32) -> Option<Duration> {
    (timeout != TIMEOUT_INFINITE).then(|| Duration::from_micros(timeout.into()))
}

pub(crate) fn create(
    ia: Handle,
    len: i32,
    cno: Handle,
    flags: u32,
    mut handle: Out<Handle>,
) -> Result {
    let (ia, len) = (Ia::get(ia)?, at_least(1, len, 2)?);
    Failure::check_flags(flags, EVD_DEFAULT_FLAG | EVD_SOFTWARE_FLAG | EVD_EXTENSION_BASE, 4)?;
    let handle = handle.required(5)?;
    let evd = Evd::create(&ia, len, flags)?;
    evd.link(cno).inspect_err(|_| evd.destroy())?;
    if flags & EVD_ASYNC_FLAG != 0 {
        ia.offer_async_evd(&evd, None);
    }
    handle.write(evd.handle);
    Ok(())
}

pub(crate) fn query(evd: Handle, mask: u32, mut param: Out<EvdParam>) -> Result {
    let evd = Evd::get(evd)?;
    let state = evd.state.lock();
    let enabled = if state.disabled { EVD_STATE_DISABLED } else { EVD_STATE_ENABLED };
    let waitable = if state.unwaitable { EVD_STATE_UNWAITABLE } else { EVD_STATE_WAITABLE };
    let mode = match state.mode {
        Mode::Threshold => EVD_STATE_CONFIG_THRESHOLD,
        Mode::Unsignalled => EVD_STATE_CONFIG_NOTIFY,
        Mode::Solicited => EVD_STATE_CONFIG_SOLICITED,
    };
    param.answer(mask, EVD_FIELD_ALL)?.write(EvdParam {
        ia_handle: evd.ia.consumer_handle(),
        evd_qlen: count(evd.queue.capacity()),
        evd_state: enabled | waitable | mode,
        cno_handle: handle_of(&state.cno),
        evd_flags: evd.flags,
    });
    Ok(())
}

pub(crate) fn modify_cno(evd: Handle, cno: Handle) -> Result {
    Evd::get(evd)?.link(cno)
}

pub(crate) fn enable(evd: Handle) -> Result {
    Evd::get(evd).map(|evd| evd.set_disabled(false))
}

pub(crate) fn disable(evd: Handle) -> Result {
    Evd::get(evd).map(|evd| evd.set_disabled(true))
}

pub(crate) fn set_unwaitable(evd: Handle) -> Result {
    Evd::get(evd).map(|evd| evd.set_unwaitable(true))
}

pub(crate) fn clear_unwaitable(evd: Handle) -> Result {
    Evd::get(evd).map(|evd| evd.set_unwaitable(false))
}

pub(crate) fn resize(evd: Handle, len: i32) -> Result {
    Evd::get(evd)?.queue.resize(at_least(1, len, 2)?).map_err(|error| match error {
        Error::OutOfRange { .. } => Failure::resources(RESOURCE_TEVD),
        other => other.into(),
    })
}

#[inline]
pub(crate) fn post_se(evd: Handle, event: In<Event>) -> Result {
    let (evd, value) = (Evd::get(evd)?, event.software_value(2)?);
    if evd.flags & EVD_SOFTWARE_FLAG == 0 {
        return Err(Failure::argument(1));
    }
    evd.queue.post(value).map_err(|error| match error {
        Error::QueueFull { .. } => Failure::bare(QUEUE_FULL),
        other => other.into(),
    })
}

#[inline]
pub(crate) fn dequeue(evd: Handle, mut event: Out<Event>) -> Result {
    let (evd, event) = (Evd::get(evd)?, event.required(2)?);
    match evd.queue.dequeue() {
        // Looked at where it lies: moving the event first would stall on the stores that made it.
        taken @ Ok(Some(dapl::Event::Software(value))) => {
            mem::forget(taken);
            write_software_event(event, evd.handle, value);
        }
        other => _ = event.write(evd.first_shown(other)?),
    }
    Ok(())
}

#[inline]
pub(crate) fn wait(
    evd: Handle,
    timeout: u32,
    threshold: i32,
    mut event: Out<Event>,
    mut more: Out<i32>,
) -> Result {
    let (evd, threshold) = (Evd::get(evd)?, at_least(1, threshold, 3)?);
    let (event, more) = (event.required(4)?, more.required(5)?.write(0));
    if threshold > 1 && evd.state.lock().mode != Mode::Threshold {
        return Err(Failure::state(INVALID_STATE_EVD_CONFIG_NOTIFY));
    }
    let mut timeout = duration(timeout);
    // Reading the clock costs as much as the rest of the call, and only a hidden event needs it.
    let mut since = evd.notes.may_hide().then(Instant::now);
    loop {
        match evd.queue.wait_threshold(threshold, timeout) {
            taken @ Ok((dapl::Event::Software(value), left)) => {
                mem::forget(taken);
                write_software_event(event, evd.handle, value);
                *more = count(left);
                return Ok(());
            }
            Ok((taken, left)) => {
                if let Some(shown) = evd.translate(taken) {
                    event.write(shown);
                    *more = count(left);
                    return Ok(());
                }
            }
            Err(error) => return Err(evd.refusal(error, more)),
        }
        let spent = since.replace(Instant::now()).map_or(Duration::ZERO, |since| since.elapsed());
        timeout = timeout.map(|timeout| timeout.saturating_sub(spent));
    }
}

pub(crate) fn free(evd: Handle) -> Result {
    Evd::get(evd)?.free(INVALID_STATE_EVD_IN_USE)
}
