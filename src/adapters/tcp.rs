//! `tcp:ADDRESS`, or `tcp` for the loopback address.

use std::net::IpAddr;

use dapl_ats::Monitor;
use dapl_iwarp::Tcp;

use super::{Kind, Listing, Options};
use crate::{Adapter, AdapterBuilder, Error, Result};

pub(super) const KIND: Kind = Kind { name: "tcp", open, list };

fn open(address: &str, _: &Options) -> Result<AdapterBuilder> {
    let address = if address.is_empty() { "127.0.0.1" } else { address };
    Ok(Adapter::builder(Tcp::new(address.parse()?)?))
}

fn list() -> Result<Vec<Listing>> {
    let unlisted = |error| Error::Device(format!("cannot list local addresses: {error}").into());
    let mut addresses = Monitor::manual().map_err(unlisted)?.addresses();
    // A link-local address reaches no further than its cable, and needs an interface index.
    addresses.retain(|it| !matches!(it.address(), IpAddr::V6(ip) if ip.is_unicast_link_local()));
    let listings = addresses.iter().map(|local| Listing {
        name: format!("tcp:{}", local.address()),
        details: vec![("interface", local.interface().into())],
    });
    Ok(listings.collect())
}
