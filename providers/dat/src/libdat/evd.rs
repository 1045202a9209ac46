//! Event dispatchers, and the notification objects that wait on several.

use std::{
    collections::BTreeSet,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use dapl_dat_abi::{self as abi, *};
use zerocopy::FromZeros;

use super::{
    calls::{Result, call, count, log_leak, microseconds},
    event::Event,
    ia::Ia,
};

/// A consumer notification object.
pub struct Cno {
    ia: Arc<Ia>,
    handle: Handle,
}

impl Cno {
    /// Creates one.
    pub fn new(ia: &Arc<Ia>) -> Result<Arc<Self>> {
        let mut handle = Handle::NULL;
        // SAFETY: the adapter is open, and zeros stand for no agent.
        unsafe { call!(ia.calls, cno_create(ia.handle, ProxyAgent::new_zeroed(), &mut handle)) }?;
        Ok(Arc::new(Self { ia: ia.clone(), handle }))
    }

    /// Waits for a trigger, and returns one of the EVDs that gave it. `None` is a timeout.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Option<Handle>> {
        let (timeout, mut evd) = (microseconds(timeout), Handle::NULL);
        // SAFETY: the handle is live.
        let waited = unsafe { call!(self.ia.calls, cno_wait(self.handle, timeout, &mut evd)) };
        Ok(has_come(waited)?.then_some(evd))
    }
}

impl Drop for Cno {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is not used again.
        log_leak(unsafe { call!(self.ia.calls, cno_free(self.handle)) });
    }
}

/// An event dispatcher.
pub struct Evd {
    pub(super) ia: Arc<Ia>,
    handle: Handle,
    takes_connection_events: bool,
    /// The live endpoints whose connection events it takes. Those point into their endpoint.
    endpoints: Mutex<BTreeSet<Handle>>,
    _cno: Option<Arc<Cno>>,
}

impl Evd {
    /// Creates one for at least `len` events of the streams in `flags`.
    pub fn new(ia: &Arc<Ia>, len: usize, flags: u32, cno: Option<&Arc<Cno>>) -> Result<Arc<Self>> {
        let (notified, mut handle) = (cno.map_or(Handle::NULL, |cno| cno.handle), Handle::NULL);
        // SAFETY: the handles are live.
        unsafe {
            call!(ia.calls, evd_create(ia.handle, count(len), notified, flags, &mut handle))
        }?;
        Ok(Arc::new(Self {
            ia: ia.clone(),
            handle,
            takes_connection_events: flags & EVD_CONNECTION_FLAG != 0,
            endpoints: Mutex::default(),
            _cno: cno.cloned(),
        }))
    }

    /// What a [`Cno`] names it by.
    pub fn handle(&self) -> Handle {
        self.handle
    }

    /// Takes the next event, if there is one.
    #[inline]
    pub fn dequeue(&self) -> Result<Option<Event>> {
        // SAFETY: the handle is live.
        self.take(|raw| unsafe { call!(self.ia.calls, evd_dequeue(self.handle, raw)) })
    }

    /// Waits for the next event. `None` is a timeout.
    pub fn wait(&self, timeout: Option<Duration>) -> Result<Option<Event>> {
        self.wait_for(1, timeout).map(|(event, _)| event)
    }

    /// Waits until it holds `threshold` events. Returns the first, and how many are left.
    pub fn wait_for(
        &self,
        threshold: usize,
        timeout: Option<Duration>,
    ) -> Result<(Option<Event>, usize)> {
        let (calls, timeout, mut left) = (self.ia.calls, microseconds(timeout), 0);
        // SAFETY: the handle is live.
        let event = self.take(|raw| unsafe {
            call!(calls, evd_wait(self.handle, timeout, count(threshold), raw, &mut left))
        })?;
        Ok((event, left.try_into().unwrap_or(0)))
    }

    /// Posts a software event.
    pub fn post_software(&self, value: u64) -> Result<()> {
        let mut raw = abi::Event::new_zeroed();
        raw.event_number = SOFTWARE_EVENT;
        raw.event_data.software = value;
        // SAFETY: the handle is live, and the library copies the event.
        unsafe { call!(self.ia.calls, evd_post_se(self.handle, &raw)) }
    }

    #[inline]
    fn take(&self, fill: impl FnOnce(&mut abi::Event) -> Result<()>) -> Result<Option<Event>> {
        let mut raw = abi::Event::new_zeroed();
        if !has_come(fill(&mut raw))? {
            return Ok(None);
        }
        let endpoints = self.takes_connection_events.then(|| self.endpoints());
        let is_live = |ep| endpoints.as_ref().is_some_and(|live| live.contains(&ep));
        // SAFETY: an endpoint leaves the set, whose lock is held, before it is freed.
        Ok(Some(unsafe { Event::decode(&self.ia, &raw, is_live) }))
    }

    pub(super) fn endpoints(&self) -> MutexGuard<'_, BTreeSet<Handle>> {
        self.endpoints.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Drop for Evd {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and is not used again.
        self.ia.note_free(unsafe { call!(self.ia.calls, evd_free(self.handle)) });
    }
}

impl Ia {
    /// Has the adapter's async EVD trigger `cno` from now on, or no CNO.
    pub fn set_async_cno(&self, cno: Option<&Cno>) -> Result<()> {
        let cno = cno.map_or(Handle::NULL, |cno| cno.handle);
        // SAFETY: both handles are live, and DAT refuses to free a CNO that an EVD triggers.
        unsafe { call!(self.calls, evd_modify_cno(self.async_evd, cno)) }
    }

    /// Takes the next event of the adapter's async EVD, if there is one.
    pub fn dequeue_async(self: &Arc<Self>) -> Result<Option<Event>> {
        let mut raw = abi::Event::new_zeroed();
        // SAFETY: that EVD lives as long as the adapter.
        unsafe {
            let taken = call!(self.calls, evd_dequeue(self.async_evd, &mut raw));
            Ok(has_come(taken)?.then(|| Event::decode(self, &raw, |_| false)))
        }
    }
}

/// Whether a dequeue or a wait has found anything.
#[inline]
fn has_come(outcome: Result<()>) -> Result<bool> {
    match outcome {
        Err(failure) if matches!(failure.kind(), QUEUE_EMPTY | TIMEOUT_EXPIRED) => Ok(false),
        outcome => outcome.map(|()| true),
    }
}
