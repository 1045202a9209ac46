//! Consumer notification objects, and their proxy agents.

use std::{
    os::fd::AsRawFd,
    sync::Arc,
    task::{Context, Poll, Wake, Waker},
    thread::{self, JoinHandle, Thread},
};

use dapl::{Descriptor, Error, WaitSet};
use parking_lot::Mutex;

use crate::{
    abi::*,
    boundary::{Out, Pointer},
    evd::duration,
    failure::{Failure, Result},
    handle::Handle,
    ia::Ia,
    object::{Any, Kind, Object, table},
};

const NO_AGENT: ProxyAgent = ProxyAgent { instance_data: Pointer::NULL, proxy_agent_func: None };

/// The key of each EVD in the set is its handle.
pub(crate) struct Cno {
    pub(crate) set: WaitSet,
    descriptor: Option<Descriptor>,
    agency: Mutex<Agency>,
}

/// The agent runs on a thread of its own, so that it may make any DAT call.
#[derive(Default)]
struct Agency {
    agent: Option<ProxyAgent>,
    thread: Option<JoinHandle<()>>,
    /// The trigger that the agent was last given, which the next wait also gets.
    remembered: Option<u64>,
}

impl Kind for Cno {
    const INVALID: u32 = INVALID_HANDLE_CNO;
    table!(Cno);

    fn handle_type(&self) -> u32 {
        HANDLE_TYPE_CNO
    }

    fn release(cno: &Object<Self>) {
        // An agent is told of an abrupt close, but not of a free.
        if !cno.ia.is_closing() {
            cno.agency.lock().agent = None;
        }
        cno.set.close();
        let Some(worker) = cno.agency.lock().thread.take() else { return };
        worker.thread().unpark();
        if worker.thread().id() != thread::current().id() {
            _ = worker.join();
        }
    }
}

impl Object<Cno> {
    fn install(self: &Arc<Self>, agent: ProxyAgent) -> Result {
        let mut agency = self.agency.lock();
        if self.is_freed() {
            return Err(Failure::handle(Cno::INVALID));
        }
        if agent.proxy_agent_func.is_some() && agency.thread.is_none() {
            let cno = self.clone();
            let spawned =
                thread::Builder::new().name("dapl-agent".into()).spawn(move || cno.serve());
            agency.thread = Some(spawned.map_err(|_| Failure::resources(RESOURCE_MEMORY))?);
        }
        agency.agent = agent.proxy_agent_func.map(|_| agent);
        agency.thread.iter().for_each(|worker| worker.thread().unpark());
        Ok(())
    }

    /// Calls each agent that is installed once, until the CNO is freed.
    fn serve(&self) {
        let waker = Waker::from(Arc::new(Unpark(thread::current())));
        loop {
            let mut agency = self.agency.lock();
            let trigger = match agency.agent {
                Some(_) => self.set.poll_ready(&mut Context::from_waker(&waker)),
                None if self.is_freed() => return,
                None => Poll::Pending,
            };
            let Poll::Ready(trigger) = trigger else {
                drop(agency);
                thread::park();
                continue;
            };
            agency.remembered = trigger.ok();
            let (agent, key) = (agency.agent.take().unwrap_or(NO_AGENT), agency.remembered);
            drop(agency);
            let evd = key.map(Handle::from_token).unwrap_or_default();
            agent.proxy_agent_func.inspect(|call| call(agent.instance_data, evd));
            // An agent that installs itself again must not be told of the close for ever.
            if key.is_none() {
                return;
            }
        }
    }

    #[inline]
    fn poll(&self) -> Option<u64> {
        self.set.try_wait().or_else(|| self.agency.lock().remembered.take())
    }
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

pub(crate) fn create(ia: Handle, agent: ProxyAgent, mut handle: Out<Handle>) -> Result {
    let (ia, handle) = (Ia::get(ia)?, handle.required(3)?);
    let cno = Cno { set: WaitSet::new(), descriptor: None, agency: Mutex::default() };
    let cno = Object::create(&ia, |_, _| Ok(cno))?;
    cno.install(agent).inspect_err(|_| cno.destroy())?;
    handle.write(cno.handle);
    Ok(())
}

pub(crate) fn fd_create(ia: Handle, mut fd: Out<i32>, mut handle: Out<Handle>) -> Result {
    let (ia, fd, handle) = (Ia::get(ia)?, fd.required(2)?, handle.required(3)?);
    let set = WaitSet::new();
    let descriptor = set.descriptor()?;
    fd.write(descriptor.as_raw_fd());
    let cno = Cno { set, descriptor: Some(descriptor), agency: Mutex::default() };
    handle.write(Object::create(&ia, |_, _| Ok(cno))?.handle);
    Ok(())
}

pub(crate) fn modify_agent(cno: Handle, agent: ProxyAgent) -> Result {
    Cno::get(cno)?.install(agent)
}

pub(crate) fn query(cno: Handle, mask: u32, mut param: Out<CnoParam>) -> Result {
    let cno = Cno::get(cno)?;
    let (proxy_type, proxy) = match (cno.agency.lock().agent, &cno.descriptor) {
        (Some(agent), _) => (PROXY_TYPE_AGENT, Proxy { agent }),
        (None, Some(descriptor)) => (PROXY_TYPE_FD, Proxy { fd: descriptor.as_raw_fd() }),
        (None, None) => (PROXY_TYPE_NONE, Proxy { agent: NO_AGENT }),
    };
    // The header numbers this mask's fields, where the others have a bit for each.
    let answer = param.answer(mask, CNO_FIELD_ALL | CNO_FIELD_PROXY)?;
    answer.write(CnoParam { ia_handle: cno.ia.consumer_handle(), proxy_type, proxy });
    Ok(())
}

pub(crate) fn wait(cno: Handle, timeout: u32, mut evd: Out<Handle>) -> Result {
    let (cno, evd) = (Cno::get(cno)?, evd.required(3)?.write(Handle::NULL));
    let key = match cno.poll() {
        Some(key) => key,
        None => {
            let _waiter = cno.hold()?;
            match cno.set.wait(duration(timeout)) {
                Ok(key) => key,
                Err(Error::Deserted | Error::Closed) => return Ok(()),
                Err(Error::TimedOut) => return Err(Failure::bare(QUEUE_EMPTY)),
                Err(other) => return Err(other.into()),
            }
        }
    };
    *evd = Handle::from_token(key);
    Ok(())
}

/// Says which EVD made the descriptor readable.
pub(crate) fn trigger(cno: Handle, mut evd: Out<Handle>) -> Result {
    let (cno, evd) = (Cno::get(cno)?, evd.required(2)?.write(Handle::NULL));
    *evd = cno.poll().map(Handle::from_token).ok_or(Failure::bare(QUEUE_EMPTY))?;
    Ok(())
}

pub(crate) fn free(cno: Handle) -> Result {
    Cno::get(cno)?.free(INVALID_STATE_CNO_IN_USE)
}
