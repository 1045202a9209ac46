//! `libdaplevd.so`: a uDAPL 2.0 provider that libdat2 loads for C programs.
//!
//! Each kind of DAT object has a module whose functions are the `dat_*` calls of the same name,
//! with the same arguments in the same order. `provider` puts them in the table that libdat2 calls
//! through.
//!
//! A DAT EVD is a [`dapl::Evd`], and a CNO is a [`dapl::WaitSet`]. Completions and software events
//! go straight to the consumer's EVD and are translated as they are taken. Connection events and
//! requests first pass through `relay`, since DAT's endpoints have states of their own to keep.

mod abi;
mod address;
mod attributes;
mod boundary;
mod cno;
mod cr;
mod ep;
mod evd;
mod event;
mod extension;
mod failure;
mod handle;
mod hazard;
mod ia;
mod lmr;
mod object;
mod provider;
mod pz;
mod relay;
mod rmr;
mod service_point;
mod srq;
