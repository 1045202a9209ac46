//! Interface adapters.

use std::{
    collections::BTreeMap,
    ffi::c_char,
    sync::{Arc, OnceLock},
};

use dapl::{Adapter, Subscription};
use parking_lot::Mutex;

use crate::{
    abi::*,
    address::StoredAddress,
    attributes,
    boundary::{In, InOut, Out},
    cno::Cno,
    ep::Ep,
    evd::Evd,
    failure::{Failure, Result, at_least},
    handle::Handle,
    hazard,
    object::{Any, Held, Kind, Object, table},
    provider::{self, Registration},
    relay::Relay,
};

const ASYNC_EXISTS: Handle = Handle::from_token(1);
const OUT_OF_SCOPE: Handle = Handle::from_token(2);

/// An open adapter, as all of its objects share it.
pub(crate) struct Ia {
    pub(crate) adapter: Adapter,
    pub(crate) registration: Arc<Registration>,
    pub(crate) address: StoredAddress,
    pub(crate) named_attributes: Vec<NamedAttr>,
    pub(crate) relay: Relay,
    pub(crate) async_evd: Mutex<Option<AsyncEvd>>,
    handle: OnceLock<Handle>,
    /// `None` once it is closing.
    objects: Mutex<Option<BTreeMap<Handle, Arc<dyn Any>>>>,
}

/// Where an adapter's async events go.
pub(crate) struct AsyncEvd {
    pub(crate) evd: Arc<Object<Evd>>,
    /// Set for the EVD that open made or was given, which the consumer cannot free.
    held: Option<Held<Evd>>,
    _subscription: Subscription,
}

/// What an adapter's handle names.
pub(crate) struct Opened;

impl Kind for Opened {
    const INVALID: u32 = INVALID_HANDLE_IA;
    table!(Opened);

    fn handle_type(&self) -> u32 {
        HANDLE_TYPE_IA
    }
}

impl Ia {
    pub(crate) fn get(handle: Handle) -> Result<Arc<Self>> {
        Opened::get(handle).map(|opened| opened.ia.clone())
    }

    /// Opens it with no async EVD, and returns its handle too.
    pub(crate) fn open(name: In<c_char>) -> Result<(Arc<Self>, Handle)> {
        let registration = Registration::find(name.text().ok_or(Failure::argument(1))?)?;
        // This is quickest before there are any threads of ours.
        hazard::prepare().map_err(|errno| dapl::Error::os("register for membarrier", errno))?;
        let adapter = dapl::open(&registration.adapter)?;
        let ia = Arc::new(Self {
            address: StoredAddress::new(adapter.info().address, 0),
            named_attributes: attributes::named(adapter.info()),
            relay: Relay::new()?,
            async_evd: Mutex::default(),
            handle: OnceLock::new(),
            objects: Mutex::new(Some(BTreeMap::new())),
            adapter,
            registration,
        });
        let handle = Object::create(&ia, |_, _| Ok(Opened))?.handle;
        ia.handle.get_or_init(|| handle);
        Ok((ia, handle))
    }

    /// Its handle as the consumer knows it.
    pub(crate) fn consumer_handle(&self) -> Handle {
        self.handle.get().copied().map(provider::consumer_handle).unwrap_or_default()
    }

    /// Returns false if the adapter is closing.
    pub(crate) fn adopt(&self, object: Arc<dyn Any>) -> bool {
        self.objects.lock().as_mut().map(|all| all.insert(object.handle(), object)).is_some()
    }

    pub(crate) fn disown(&self, handle: Handle) {
        let _object = self.objects.lock().as_mut().and_then(|all| all.remove(&handle));
    }

    pub(crate) fn is_closing(&self) -> bool {
        self.objects.lock().is_none()
    }

    /// The handles of all its objects.
    pub(crate) fn handles(&self) -> Vec<Handle> {
        self.objects.lock().iter().flat_map(BTreeMap::keys).copied().collect()
    }

    /// The queue for an async stream that starts now.
    pub(crate) fn async_queue(&self) -> dapl::Evd {
        let current = self.async_evd.lock();
        current.as_ref().map_or(&self.relay.queue, |current| &current.evd.queue).clone()
    }

    /// Makes `evd` the async EVD, unless there is one.
    pub(crate) fn offer_async_evd(&self, evd: &Arc<Object<Evd>>, held: Option<Held<Evd>>) {
        let mut current = self.async_evd.lock();
        if current.as_ref().is_none_or(|current| current.evd.is_freed()) {
            let token = self.handle.get().map_or(0, |handle| handle.token());
            let _subscription = self.adapter.subscribe(&evd.queue, token);
            *current = Some(AsyncEvd { evd: evd.clone(), held, _subscription });
        }
    }

    /// Gives it the async EVD that `asked` stands for, and returns what open answers.
    fn attach_async_evd(self: &Arc<Self>, asked: Handle, len: usize) -> Result<Handle> {
        let evd = match asked {
            ASYNC_EXISTS => return Ok(OUT_OF_SCOPE),
            Handle::NULL => Evd::create(self, len.max(1), EVD_ASYNC_FLAG)?.hold()?,
            existing => Evd::hold(existing, EVD_ASYNC_FLAG, INVALID_HANDLE_EVD_ASYNC)?,
        };
        self.offer_async_evd(&evd, Some(evd.clone()));
        Ok(evd.handle)
    }

    /// Destroys every object. With `graceful`, it refuses if the consumer made any of them.
    pub(crate) fn close(&self, graceful: bool) -> Result {
        let own_evd = self.async_evd.lock().as_ref().and_then(|it| Some(it.held.as_ref()?.handle));
        let is_ours = |object: &Arc<dyn Any>| {
            [HANDLE_TYPE_IA, HANDLE_TYPE_CR].contains(&object.handle_type())
                || Some(object.handle()) == own_evd
                || Ep::get(object.handle()).is_ok_and(|ep| ep.is_tentative())
        };
        let mut objects = self.objects.lock();
        if graceful && !objects.iter().flat_map(BTreeMap::values).all(is_ours) {
            return Err(Failure::state(INVALID_STATE_IA_IN_USE));
        }
        let all = objects.take().ok_or(Failure::handle(INVALID_HANDLE_IA))?;
        drop(objects);

        // Every wait ends first: before the adapter flushes anything, and before an agent that may
        // be in one is joined. Endpoints go last, when they have no peer to wait for.
        all.keys().flat_map(|&handle| Evd::get(handle)).for_each(|evd| evd.queue.abort());
        all.keys().flat_map(|&handle| Cno::get(handle)).for_each(|cno| cno.set.close());
        let (endpoints, others): (Vec<_>, Vec<_>) =
            all.into_values().partition(|object| object.handle_type() == HANDLE_TYPE_EP);
        others.iter().for_each(|object| object.destroy());
        self.relay.stop();
        self.adapter.close();
        endpoints.iter().for_each(|object| object.destroy());
        self.async_evd.lock().take();
        Ok(())
    }
}

pub(crate) fn open(
    name: In<c_char>,
    async_len: i32,
    async_evd: InOut<Handle>,
    mut handle: Out<Handle>,
) -> Result {
    let async_len = at_least(0, async_len, 2)?;
    let (asked, answer) = async_evd.split();
    let (asked, handle) = (asked.required(3)?, handle.required(4)?);
    let (ia, opened) = Ia::open(name)?;
    answer.offer(ia.attach_async_evd(asked, async_len).inspect_err(|_| _ = ia.close(false))?);
    handle.write(opened);
    Ok(())
}

pub(crate) fn query(
    ia: Handle,
    async_evd: Out<Handle>,
    ia_mask: u64,
    mut ia_attributes: Out<IaAttr>,
    provider_mask: u64,
    mut provider_attributes: Out<ProviderAttr>,
) -> Result {
    let ia = Ia::get(ia)?;
    Failure::check_flags(ia_mask, IA_FIELD_ALL, 3)?;
    Failure::check_flags(provider_mask, PROVIDER_FIELD_ALL, 5)?;
    if ia_mask != 0 {
        ia_attributes.required(4)?;
    }
    if provider_mask != 0 {
        provider_attributes.required(6)?;
    }
    let current = ia.async_evd.lock().as_ref().map(|current| current.evd.clone());
    async_evd.offer(current.filter(|evd| !evd.is_freed()).map_or(OUT_OF_SCOPE, |evd| evd.handle));
    ia_attributes.offer(attributes::of_adapter(&ia));
    provider_attributes.offer(attributes::of_provider(&ia));
    Ok(())
}

pub(crate) fn close(ia: Handle, flags: u32) -> Result {
    let ia = Ia::get(ia)?;
    Failure::check_flags(flags, CLOSE_GRACEFUL_FLAG, 2)?;
    ia.close(flags == CLOSE_GRACEFUL_FLAG)
}

/// No adapter is a failover path for another.
pub(crate) fn ha_related(ia: Handle, _other: In<c_char>, mut related: Out<u32>) -> Result {
    Ia::get(ia)?;
    related.required(3)?.write(false.into());
    Ok(())
}
