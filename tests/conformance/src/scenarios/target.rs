//! Exposed memory with known contents, and margins that nobody may touch.

use dapl_evd::{Access, Capabilities, Exposed, RemoteRegion};

use super::declares;
use crate::{Checked, Host, Promise, Rig, failure::same_bytes, rig::pattern};

const MARGIN: usize = 256;
const SEED: u64 = 4242;

/// The rights for every one-sided operation that the adapter declares.
pub(crate) fn declared_access(rig: &Rig) -> Access {
    let rights = [
        (Capabilities::WRITE, Access::REMOTE_WRITE),
        (Capabilities::READ, Access::REMOTE_READ),
        (Capabilities::ATOMICS, Access::REMOTE_ATOMIC),
    ];
    rights.into_iter().filter(|&(needs, _)| declares(rig, needs)).map(|(_, right)| right).collect()
}

pub(super) struct Target(Exposed<Framed>);

/// Lends only its middle, which is as aligned as the allocator made the whole.
pub(super) struct Framed(Vec<u8>);

impl AsMut<[u8]> for Framed {
    fn as_mut(&mut self) -> &mut [u8] {
        let end = self.0.len() - MARGIN;
        &mut self.0[MARGIN..end]
    }
}

impl Framed {
    /// Checks the margins, and that the middle is as it began outside the range `changed`.
    pub(super) fn untouched_but(&self, changed: std::ops::Range<usize>) -> Checked {
        let mut wanted = pattern(SEED, self.0.len());
        let changed = changed.start + MARGIN..changed.end + MARGIN;
        wanted[changed.clone()].copy_from_slice(&self.0[changed]);
        same_bytes("the target's memory, with its margins,", &self.0, &wanted)
            .map_err(|failure| failure.or(Promise::Protection))
    }
}

impl Target {
    /// `len` bytes on `host`, with every right that the adapter declares.
    pub(super) fn new(rig: &Rig, host: Host, len: usize) -> Checked<Self> {
        Self::with(rig, host, len, declared_access(rig))
    }

    pub(super) fn with(rig: &Rig, host: Host, len: usize, access: Access) -> Checked<Self> {
        Ok(Self(rig.zone(host).expose(Framed(pattern(SEED, len + 2 * MARGIN)), access)?))
    }

    pub(super) fn all(&self) -> RemoteRegion {
        self.0.remote()
    }

    pub(super) fn part(&self, offset: usize, len: usize) -> Checked<RemoteRegion> {
        Ok(self.all().slice(offset as u64..(offset + len) as u64)?)
    }

    pub(super) fn bytes(&self) -> Checked<Vec<u8>> {
        let mut bytes = vec![0; self.0.size()];
        self.0.read(0, &mut bytes)?;
        Ok(bytes)
    }

    pub(super) fn exposed(&self) -> &Exposed<Framed> {
        &self.0
    }

    pub(super) fn revoke(self) -> Framed {
        self.0.revoke()
    }
}
