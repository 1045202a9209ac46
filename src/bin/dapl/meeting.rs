//! How a client and a server find each other: `--listen`, a peer's address, or a peer of our own.

use std::{
    fmt::Display,
    net::{IpAddr, Ipv4Addr, Ipv6Addr, UdpSocket},
    thread,
};

use anyhow::{Context, Result, anyhow, bail, ensure};
use dapl::{Adapter, Address, Evd, Incoming, Lane, Listener};
use rustix::thread::{CpuSet, sched_setaffinity};
use serde_json::{Value, json};

use crate::{
    args::{AdapterArg, DEFAULT_PORT, Place, Target},
    child::{self, Child},
    output::{self, Output},
};

/// The most buffer memory that a listener sets aside for what its clients ask.
pub(crate) const LISTENER_MEMORY: usize = 2 << 30;

/// The arguments that say who the peer is, for `#[command(flatten)]`.
#[derive(clap::Args)]
pub(crate) struct Meeting {
    /// The listener: HOST:PORT, [IPV6]:PORT, or a host on port 7471. With neither this nor
    /// --listen, a peer is started for the occasion
    #[arg(conflicts_with = "listen")]
    peer: Option<Place>,
    /// Serve clients until interrupted. Port 0 takes any free one [default: 7471]
    #[arg(short, long, value_name = "PORT", num_args = 0..=1, default_missing_value = "7471")]
    listen: Option<Place>,
    /// With --listen, stop after the first client
    #[arg(long, requires = "listen", conflicts_with = "peer")]
    once: bool,
    /// The adapter: tcp:ADDRESS, shm, verbs:NAME or sim [default: tcp:127.0.0.1, or tcp on the
    /// address that reaches PEER]
    #[arg(short, long, value_name = "SPEC")]
    adapter: Option<String>,
    /// Pin this process to the first CPU, and a peer that it starts to the second
    #[arg(long, value_name = "A,B", value_parser = cpus)]
    cpus: Option<(usize, Option<usize>)>,
    #[arg(long, hide = true)]
    attached: bool,
}

/// The listening side of a subcommand.
pub(crate) struct Service {
    pub(crate) name: &'static str,
    pub(crate) serve: fn(&Server) -> Result<()>,
}

impl Meeting {
    /// Serves with `--listen`. Otherwise it runs `client` against the peer.
    pub(crate) fn run(
        &self,
        service: &Service,
        out: Output,
        client: impl FnOnce(&Adapter, Target) -> Result<()>,
    ) -> Result<()> {
        if self.attached {
            child::attach()?;
        }
        let (our_cpu, peer_cpu) = self.cpus.unzip();
        // Before the adapter opens, so that its helper thread is pinned too.
        pin(our_cpu)?;
        let spec = self.choose_adapter()?;
        let adapter = spec.open()?;
        let local = adapter.info().address;
        if let Some(place) = &self.listen {
            let address = place.resolve(Some(local))?;
            ensure!(address == local, "cannot listen on {address}: the adapter is at {local}");
            let out = Some(out);
            let server = Server::new(&adapter, adapter.lane().clone(), place.port, self.once, out)?;
            let (name, at) = (&adapter.info().name, server.target());
            let facts = json!({ "adapter": name, "listening": at.to_string(), "port": at.1 });
            server.report(format_args!("listening at {at} on {name}"), &facts)?;
            (service.serve)(&server)
        } else if let Some(place) = &self.peer {
            client(&adapter, Target(place.resolve(Some(local))?, place.port))
        } else if is_simulated(&adapter) {
            with_thread(service, &adapter, peer_cpu.flatten(), client)
        } else {
            with_process(service, &adapter, &spec, peer_cpu.flatten(), client)
        }
    }

    fn choose_adapter(&self) -> Result<AdapterArg> {
        let spec = match (&self.adapter, &self.listen, &self.peer) {
            (Some(spec), ..) => spec.clone(),
            (_, Some(place), _) => format!("tcp:{}", place.resolve(None)?),
            (.., Some(place)) => format!("tcp:{}", source_for(place.resolve(None)?)?),
            _ => return Ok(AdapterArg::default()),
        };
        Ok(AdapterArg { spec })
    }
}

/// Whether the adapter reaches only its own process.
pub(crate) fn is_simulated(adapter: &Adapter) -> bool {
    adapter.info().name.split(':').next() == Some("sim")
}

fn with_process(
    service: &Service,
    adapter: &Adapter,
    spec: &AdapterArg,
    cpu: Option<usize>,
    client: impl FnOnce(&Adapter, Target) -> Result<()>,
) -> Result<()> {
    let cpu = cpu.map(|cpu| cpu.to_string());
    let mut args = vec![service.name, "--adapter", &spec.spec, "--listen", "0", "--once"];
    args.extend(cpu.iter().flat_map(|cpu| ["--cpus", cpu]));
    let (mut peer, port) = Child::listener(&args)?;
    match client(adapter, Target(adapter.info().address, port)) {
        Ok(()) => peer.finish(),
        Err(error) => Err(peer.blame(error)),
    }
}

fn with_thread(
    &Service { serve, .. }: &Service,
    adapter: &Adapter,
    cpu: Option<usize>,
    client: impl FnOnce(&Adapter, Target) -> Result<()>,
) -> Result<()> {
    let server = Server::new(adapter, adapter.new_lane()?, 0, true, None)?;
    let target = server.target();
    let peer = thread::Builder::new().spawn(move || {
        let pinned = pin(cpu);
        serve(&server).and(pinned)
    });
    let peer = peer.context("cannot start a peer thread")?;
    client(adapter, target)?;
    peer.join().map_err(|_| anyhow!("the peer thread panicked"))?
}

/// The local address that the kernel would reach `peer` from. No packet is sent.
fn source_for(peer: Address) -> Result<Address> {
    let any: IpAddr = match peer.ip() {
        IpAddr::V4(_) => Ipv4Addr::UNSPECIFIED.into(),
        IpAddr::V6(_) => Ipv6Addr::UNSPECIFIED.into(),
    };
    let source = UdpSocket::bind((any, 0)).and_then(|socket| {
        socket.connect(peer.with_port(DEFAULT_PORT as u16))?;
        socket.local_addr()
    });
    source.map(Address::from).with_context(|| format!("cannot reach {peer}"))
}

fn cpus(text: &str) -> Result<(usize, Option<usize>)> {
    let cpu = |text: &str| text.trim().parse().ok().filter(|&cpu| cpu < CpuSet::MAX_CPU);
    match text.split(',').map(cpu).collect::<Vec<_>>()[..] {
        [Some(ours)] => Ok((ours, None)),
        [Some(ours), Some(peers)] => Ok((ours, Some(peers))),
        _ => bail!("expected one or two CPU numbers below {}, such as 0,1", CpuSet::MAX_CPU),
    }
}

/// Confines this thread, and those that it starts later, to `cpu`.
fn pin(cpu: Option<usize>) -> Result<()> {
    let Some(cpu) = cpu else { return Ok(()) };
    let mut only = CpuSet::new();
    only.set(cpu);
    sched_setaffinity(None, &only).map_err(|_| anyhow!("CPU {cpu} is absent, or not allowed"))
}

/// A listener, with what its service needs.
pub(crate) struct Server {
    pub(crate) adapter: Adapter,
    pub(crate) lane: Lane,
    /// Where the listener is routed.
    pub(crate) evd: Evd,
    listener: Listener,
    once: bool,
    /// `None` in a thread, which shares its client's output.
    out: Option<Output>,
}

impl Server {
    fn new(
        adapter: &Adapter,
        lane: Lane,
        port: u64,
        once: bool,
        out: Option<Output>,
    ) -> Result<Self> {
        let evd = Evd::new(256);
        let listener = lane.listener(&evd).listen(port);
        let listener = listener.with_context(|| format!("cannot listen on port {port}"))?;
        Ok(Self { adapter: adapter.clone(), lane, evd, listener, once, out })
    }

    fn target(&self) -> Target {
        Target(self.adapter.info().address, self.listener.qualifier())
    }

    fn report(&self, text: impl Display, facts: &Value) -> Result<()> {
        self.out.map_or(Ok(()), |out| out.line(text).and_then(|()| out.json(facts)))
    }

    /// Turns a client away, telling it why.
    pub(crate) fn reject(&self, incoming: Incoming, why: &anyhow::Error) {
        let (why, client) = (format!("{why:#}"), incoming.peer().0);
        output::note(format_args!("rejected {client}: {why}"));
        let fits = why.floor_char_boundary(self.adapter.info().limits.reject_data);
        // Were it refused, dropping it would still reject.
        drop(incoming.reject(&why.as_bytes()[..fits]));
    }

    /// Reports how many messages a client sent, or how it failed. Returns whether to serve more.
    pub(crate) fn conclude(&self, client: Address, served: Result<u64>) -> Result<bool> {
        match served.with_context(|| format!("client {client}")) {
            Ok(messages) => self.report(
                format_args!("served {client}: {messages} messages"),
                &json!({ "client": client.to_string(), "messages": messages }),
            )?,
            Err(error) if self.once => return Err(error),
            Err(error) => output::note(format_args!("{error:#}")),
        }
        Ok(!self.once)
    }
}
