//! Work requests and completions in their native form.

use std::{
    ffi::c_int,
    mem::{self, MaybeUninit},
    ptr,
};

use dapl_evd::{
    Flags,
    provider::{Extent, Operation},
};
use rdma_sys::{self as sys, ibv_send_flags as SendFlags, ibv_wr_opcode as opcode};

use super::status;

/// A piece of registered memory.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Segment {
    pub(crate) start: *mut u8,
    pub(crate) len: usize,
    pub(crate) key: u32,
}

impl Segment {
    pub(crate) const EMPTY: Self = Self { start: ptr::null_mut(), len: 0, key: 0 };
}

impl From<Extent> for Segment {
    #[inline]
    fn from(Extent { start, len, key, .. }: Extent) -> Self {
        Self { start, len, key }
    }
}

impl From<Segment> for sys::ibv_sge {
    #[inline]
    fn from(Segment { start, len, key }: Segment) -> Self {
        Self { addr: start.expose_provenance() as u64, length: len as u32, lkey: key }
    }
}

/// Work requests on their way to a queue pair. It keeps its storage from one post to the next.
#[derive(Default)]
pub(crate) struct Chain {
    receives: Vec<sys::ibv_recv_wr>,
    requests: Vec<sys::ibv_send_wr>,
    /// Those of the receives, then those of the requests.
    segments: Vec<sys::ibv_sge>,
}

// SAFETY: its pointers are set by `link`, and used only while the chain is borrowed.
unsafe impl Send for Chain {}

impl Chain {
    #[inline]
    pub(crate) fn clear(&mut self) {
        self.receives.clear();
        self.requests.clear();
        self.segments.clear();
    }

    /// Adds a receive. They must all come before the requests.
    #[inline]
    pub(crate) fn receive(&mut self, wr_id: u64, segments: impl Iterator<Item = Segment>) {
        debug_assert!(self.requests.is_empty());
        let (next, sg_list, num_sge) = (ptr::null_mut(), ptr::null_mut(), self.gather(segments));
        self.receives.push(sys::ibv_recv_wr { wr_id, next, sg_list, num_sge });
    }

    /// Adds a request. If it is a send or a write, `inline` copies its bytes into the queue.
    #[inline]
    pub(crate) fn request(
        &mut self,
        wr_id: u64,
        (operation, flags): (&Operation, Flags),
        inline: bool,
        segments: impl Iterator<Item = Segment>,
    ) {
        // SAFETY: the structure is plain numbers and raw pointers.
        let mut request = sys::ibv_send_wr { wr_id, ..unsafe { mem::zeroed() } };
        request.num_sge = self.gather(segments);
        let remote = |remote_addr, rkey| sys::rdma_t { remote_addr, rkey };
        let atomic = |remote_addr, rkey, compare_add, swap| sys::atomic_t {
            remote_addr,
            compare_add,
            swap,
            rkey,
        };
        let flag = |wanted: bool, flag: SendFlags| if wanted { flag.0 } else { 0 };
        let inline = flag(inline, SendFlags::IBV_SEND_INLINE);
        let solicited = flag(flags.contains(Flags::SOLICITED), SendFlags::IBV_SEND_SOLICITED);
        (request.opcode, request.send_flags) = match *operation {
            Operation::Write { address, key, immediate: None } => {
                request.wr.rdma = remote(address, key);
                (opcode::IBV_WR_RDMA_WRITE, inline)
            }
            Operation::Write { address, key, immediate: Some(immediate) } => {
                request.wr.rdma = remote(address, key);
                request.imm_data_invalidated_rkey_union.imm_data = immediate.to_be();
                (opcode::IBV_WR_RDMA_WRITE_WITH_IMM, inline | solicited)
            }
            Operation::Read { address, key } => {
                request.wr.rdma = remote(address, key);
                (opcode::IBV_WR_RDMA_READ, 0)
            }
            Operation::FetchAdd { address, key, addend } => {
                request.wr.atomic = atomic(address, key, addend, 0);
                (opcode::IBV_WR_ATOMIC_FETCH_AND_ADD, 0)
            }
            Operation::CompareSwap { address, key, expected, new } => {
                request.wr.atomic = atomic(address, key, expected, new);
                (opcode::IBV_WR_ATOMIC_CMP_AND_SWP, 0)
            }
            // The library hands out only what the provider has declared.
            _ => (opcode::IBV_WR_SEND, inline | solicited),
        };
        request.send_flags |= flag(flags.contains(Flags::FENCE), SendFlags::IBV_SEND_FENCE);
        self.requests.push(request);
    }

    #[inline]
    fn gather(&mut self, segments: impl Iterator<Item = Segment>) -> c_int {
        let before = self.segments.len();
        segments.for_each(|segment| self.segments.push(segment.into()));
        (self.segments.len() - before) as c_int
    }

    /// Sets the pointers, now that nothing will move. Gives the head of each list, or null.
    #[inline]
    pub(super) fn link(&mut self) -> (*mut sys::ibv_recv_wr, *mut sys::ibv_send_wr) {
        let mut segments = self.segments.as_mut_ptr_range().end;
        let (mut receives, mut requests) = (ptr::null_mut(), ptr::null_mut());
        for request in self.requests.iter_mut().rev() {
            segments = segments.wrapping_sub(request.num_sge as usize);
            (request.sg_list, request.next) = (segments, requests);
            requests = request;
        }
        for receive in self.receives.iter_mut().rev() {
            segments = segments.wrapping_sub(receive.num_sge as usize);
            (receive.sg_list, receive.next) = (segments, receives);
            receives = receive;
        }
        (receives, requests)
    }
}

/// Completions that have been taken from their queues. A driver sets only the fields that apply.
#[derive(Default)]
pub(crate) struct Completions(pub(super) Vec<MaybeUninit<sys::ibv_wc>>);

/// What a device says of finished work.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Completion {
    pub(crate) wr_id: u64,
    pub(crate) qp_number: u32,
    /// An `ibv_wc_status` in the low byte, and the vendor's own error above it. 0 for success.
    pub(crate) code: u32,
    /// What a successful receive got: a length, and the immediate data if it was a write's.
    pub(crate) arrival: (u32, Option<u32>),
}

impl Completions {
    /// The most that one poll takes from one queue.
    pub(crate) const BATCH: usize = 32;

    #[inline]
    pub(crate) fn len(&self) -> usize {
        self.0.len()
    }

    #[inline]
    pub(crate) fn clear(&mut self) {
        self.0.clear();
    }

    #[inline]
    pub(crate) fn get(&self, index: usize) -> Option<Completion> {
        use sys::ibv_wc_opcode::{IBV_WC_RECV, IBV_WC_RECV_RDMA_WITH_IMM};
        let raw = self.0.get(index)?.as_ptr();
        // SAFETY: only the fields are read that ibv_poll_cq(3) makes valid for the status and opcode.
        unsafe {
            let (code, arrival) = match (*raw).status {
                status::IBV_WC_SUCCESS => match (*raw).opcode {
                    IBV_WC_RECV => (0, ((*raw).byte_len, None)),
                    IBV_WC_RECV_RDMA_WITH_IMM => {
                        let immediate = (*raw).imm_data_invalidated_rkey_union.imm_data;
                        (0, ((*raw).byte_len, Some(u32::from_be(immediate))))
                    }
                    _ => (0, (0, None)),
                },
                status => ((*raw).vendor_err << 8 | status.min(0xff), (0, None)),
            };
            Some(Completion { wr_id: (*raw).wr_id, qp_number: (*raw).qp_num, code, arrival })
        }
    }
}
