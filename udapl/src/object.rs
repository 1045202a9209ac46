//! What every DAT object has: a handle, an adapter, a consumer's context, and users.

use std::{
    ops::Deref,
    sync::{
        Arc,
        atomic::{
            AtomicU64, AtomicUsize,
            Ordering::{AcqRel, Acquire, Relaxed, Release},
        },
    },
};

use crate::{
    abi::*,
    boundary::Out,
    cno::Cno,
    cr::Cr,
    ep::Ep,
    evd::Evd,
    failure::{Failure, Result},
    handle::{Handle, Table},
    hazard::Ref,
    ia::{Ia, Opened},
    lmr::Lmr,
    pz::Pz,
    rmr::Rmr,
    service_point::ServicePoint,
    srq::Srq,
};

/// A kind of DAT object.
pub(crate) trait Kind: Send + Sync + Sized + 'static {
    /// The subtype that says that a handle is not of this kind.
    const INVALID: u32;

    fn table() -> &'static Table<Object<Self>>;

    fn handle_type(&self) -> u32;

    /// Lets go of whatever must not outlast the free. Calls under way may still hold the object.
    fn release(_object: &Object<Self>) {}

    #[inline]
    fn get(handle: Handle) -> Result<Ref<Object<Self>>> {
        Self::table().get(handle).ok_or(Failure::handle(Self::INVALID))
    }

    /// The object, if it belongs to `ia`.
    fn get_in(ia: &Arc<Ia>, handle: Handle) -> Result<Ref<Object<Self>>> {
        let object = Self::table().get(handle).filter(|object| Arc::ptr_eq(&object.ia, ia));
        object.ok_or(Failure::handle(Self::INVALID))
    }
}

/// The body of [`Kind::table`]. A static cannot be generic, so each kind declares its own.
macro_rules! table {
    ($kind:ty) => {
        #[inline]
        fn table() -> &'static $crate::handle::Table<$crate::object::Object<Self>> {
            static TABLE: $crate::handle::Table<$crate::object::Object<$kind>> =
                $crate::handle::Table::new();
            &TABLE
        }
    };
}
pub(crate) use table;

/// The top bit of the count of users.
const FREED: usize = 1 << (usize::BITS - 1);

#[repr(C)] // What a call reads comes first.
pub(crate) struct Object<T> {
    pub(crate) handle: Handle,
    body: T,
    pub(crate) ia: Arc<Ia>,
    users: AtomicUsize,
    context: AtomicU64,
}

impl<T: Kind> Object<T> {
    /// Creates an object of `ia`. `build` is told its handle and its key.
    pub(crate) fn create(
        ia: &Arc<Ia>,
        build: impl FnOnce(Handle, u32) -> Result<T>,
    ) -> Result<Arc<Self>> {
        let table = T::table();
        let (handle, key) =
            table.reserve(ia.registration.table).ok_or(Failure::resources(RESOURCE_MEMORY))?;
        let body = build(handle, key).inspect_err(|_| table.withdraw(handle))?;
        let (users, context) = Default::default();
        let object = Arc::new(Self { body, handle, ia: ia.clone(), users, context });
        table.publish(handle, object.clone());
        if !ia.adopt(object.clone()) {
            object.destroy();
            return Err(Failure::handle(INVALID_HANDLE_IA));
        }
        Ok(object)
    }

    /// Keeps the consumer from freeing it.
    pub(crate) fn hold(self: &Arc<Self>) -> Result<Held<T>> {
        let held = Held(self.clone());
        match self.users.fetch_add(1, Acquire) & FREED {
            0 => Ok(held),
            _ => Err(Failure::handle(T::INVALID)),
        }
    }

    /// Frees it, unless it is held: that gives `INVALID_STATE` with the subtype `in_use`.
    pub(crate) fn free(&self, in_use: u32) -> Result {
        match self.users.compare_exchange(0, FREED, AcqRel, Acquire) {
            Ok(_) => self.dismantle(),
            Err(users) if users & FREED == 0 => return Err(Failure::state(in_use)),
            Err(_) => return Err(Failure::handle(T::INVALID)),
        }
        Ok(())
    }

    pub(crate) fn is_freed(&self) -> bool {
        self.users.load(Acquire) & FREED != 0
    }

    fn dismantle(&self) {
        T::table().withdraw(self.handle);
        T::release(self);
        self.ia.disown(self.handle);
    }
}

impl<T> Deref for Object<T> {
    type Target = T;

    #[inline]
    fn deref(&self) -> &T {
        &self.body
    }
}

/// An object of any kind.
pub(crate) trait Any: Send + Sync {
    fn handle(&self) -> Handle;
    fn handle_type(&self) -> u32;
    fn context(&self) -> &AtomicU64;
    /// Frees it even if it is held, unless that has been done.
    fn destroy(&self);
}

impl<T: Kind> Any for Object<T> {
    fn handle(&self) -> Handle {
        self.handle
    }

    fn handle_type(&self) -> u32 {
        self.body.handle_type()
    }

    fn context(&self) -> &AtomicU64 {
        &self.context
    }

    fn destroy(&self) {
        if self.users.fetch_or(FREED, AcqRel) & FREED == 0 {
            self.dismantle();
        }
    }
}

/// One object's use of another.
pub(crate) struct Held<T>(Arc<Object<T>>);

impl<T> Clone for Held<T> {
    fn clone(&self) -> Self {
        self.users.fetch_add(1, Relaxed);
        Self(self.0.clone())
    }
}

impl<T> Deref for Held<T> {
    type Target = Arc<Object<T>>;

    #[inline]
    fn deref(&self) -> &Self::Target {
        &self.0
    }
}

impl<T> Drop for Held<T> {
    fn drop(&mut self) {
        self.users.fetch_sub(1, Release);
    }
}

/// The handle of an object that may be absent.
pub(crate) fn handle_of<T>(held: &Option<Held<T>>) -> Handle {
    held.as_ref().map_or(Handle::NULL, |held| held.handle)
}

fn any(handle: Handle) -> Result<Arc<dyn Any>> {
    fn of<T: Kind>(handle: Handle) -> Option<Arc<dyn Any>> {
        T::table().get(handle).map(|object| Arc::clone(&object) as _)
    }
    let kinds = [
        of::<Ep>,
        of::<Evd>,
        of::<Cr>,
        of::<Lmr>,
        of::<Rmr>,
        of::<Cno>,
        of::<ServicePoint>,
        of::<Srq>,
        of::<Pz>,
        of::<Opened>,
    ];
    kinds.iter().find_map(|find| find(handle)).ok_or(Failure::handle(INVALID_HANDLE1))
}

pub(crate) fn set_consumer_context(handle: Handle, context: u64) -> Result {
    any(handle).map(|object| object.context().store(context, Release))
}

pub(crate) fn get_consumer_context(handle: Handle, mut context: Out<u64>) -> Result {
    let object = any(handle)?;
    context.required(2)?.write(object.context().load(Acquire));
    Ok(())
}

pub(crate) fn get_handle_type(handle: Handle, mut kind: Out<u32>) -> Result {
    let object = any(handle)?;
    kind.required(2)?.write(object.handle_type());
    Ok(())
}
