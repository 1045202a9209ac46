//! How a connection uses its fabric.

/// How a connection of an RDMA device uses its fabric. What is `None` is left to the adapter.
///
/// An adapter refuses a value that is out of range, or that its transport cannot honour, with
/// [`Error::InvalidSetting`](crate::Error::InvalidSetting).
///
/// ```
/// let lossless = dapl_evd::Tuning::new().dscp(26).retry_count(5);
/// assert_eq!(lossless.traffic_class, Some(104));
/// ```
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[must_use = "give it to an endpoint or an adapter"]
pub struct Tuning {
    /// IP's type-of-service byte, up to 255. Its upper six bits are the DSCP.
    pub traffic_class: Option<u32>,
    /// InfiniBand's service level, up to 15; on RoCE the VLAN priority, up to 7.
    pub service_level: Option<u32>,
    /// A sender waits 4.096 µs times 2 to this power for an acknowledgement. It is up to 31, and 0
    /// waits without end.
    pub ack_timeout: Option<u32>,
    /// How often a sender repeats a packet that is not acknowledged, up to 7.
    pub retry_count: Option<u32>,
    /// How long the peer pauses when it finds no receive here, in InfiniBand's code: from 1 for
    /// 0.01 ms to 31 for 492 ms, and 0 for 655 ms.
    pub rnr_timer: Option<u32>,
    /// The most bytes that a send or a write carries in its work request.
    pub inline_size: Option<u32>,
}

impl Tuning {
    /// Leaves everything to the adapter.
    pub fn new() -> Self {
        Self::default()
    }

    /// Sets the [`traffic_class`](field@Self::traffic_class).
    pub fn traffic_class(self, class: u8) -> Self {
        Self { traffic_class: Some(class.into()), ..self }
    }

    /// Sets the [`traffic_class`](field@Self::traffic_class) from a DSCP, which is up to 63.
    pub fn dscp(self, dscp: u32) -> Self {
        Self { traffic_class: Some(dscp.saturating_mul(4)), ..self }
    }

    /// Sets the [`service_level`](field@Self::service_level).
    pub fn service_level(self, level: u32) -> Self {
        Self { service_level: Some(level), ..self }
    }

    /// Sets the [`ack_timeout`](field@Self::ack_timeout).
    pub fn ack_timeout(self, exponent: u32) -> Self {
        Self { ack_timeout: Some(exponent), ..self }
    }

    /// Sets the [`retry_count`](field@Self::retry_count).
    pub fn retry_count(self, count: u32) -> Self {
        Self { retry_count: Some(count), ..self }
    }

    /// Sets the [`rnr_timer`](field@Self::rnr_timer).
    pub fn rnr_timer(self, code: u32) -> Self {
        Self { rnr_timer: Some(code), ..self }
    }

    /// Sets the [`inline_size`](field@Self::inline_size).
    pub fn inline_size(self, bytes: u32) -> Self {
        Self { inline_size: Some(bytes), ..self }
    }
}
