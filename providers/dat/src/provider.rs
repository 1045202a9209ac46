//! The provider.

#![allow(unsafe_code)]

use std::{fmt, sync::Arc, task::Waker};

use dapl_evd::{
    Error, ErrorKind, Info, Result,
    provider::{Domain, Driver, Provider},
};

use crate::{
    alerts::Alerts,
    declared,
    lane::Lane,
    libdat::{Ia, abi::IOV_CONSUMER},
    memory::Zone,
};

/// One line of dat.conf, opened through libdat2.
pub struct Dat {
    ia: Arc<Ia>,
    info: Info,
    alerts: Arc<Alerts>,
}

impl Dat {
    /// Opens the line called `name`, or the first line if that is empty.
    ///
    /// # Errors
    ///
    /// One that names the line and the library, if libdat2 or either of those is missing or fails.
    pub fn open(name: &str) -> Result<Self> {
        let ia = Ia::open(name)?;
        if ia.provider().iov_ownership_on_return != IOV_CONSUMER {
            let library = &ia.line().library;
            let why =
                format!("{library:?} keeps the segment list of each post, which is not supported");
            return Err(Error::new(ErrorKind::Unsupported, why));
        }
        Ok(Self { info: declared::info(&ia), alerts: Alerts::new(&ia), ia })
    }
}

// SAFETY: the library is trusted to keep DAT's rules, which are these: it uses a post's memory only
// until the completion or until the endpoint is freed, and a region only within its zone and rights
// and until it is freed. A connection is drained only after that free, and a failed free is reported.
unsafe impl Provider for Dat {
    fn info(&self) -> Info {
        self.info.clone()
    }

    fn open_lane(&self, waker: Waker) -> Result<Box<dyn Driver>> {
        Ok(Box::new(Lane::open(&self.ia, &self.info, &self.alerts, waker)?))
    }

    fn open_domain(&self) -> Result<Arc<dyn Domain>> {
        Ok(Arc::new(Zone::open(&self.ia, self.info.capabilities)?))
    }
}

impl fmt::Debug for Dat {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Dat").field(self.ia.line()).finish()
    }
}
