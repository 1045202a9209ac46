//! The fabric as a test holds it: its hosts, its clock and its links.

use std::{
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
    time::{Duration, Instant},
};

use dapl_ats::Table;
use dapl_evd::{Evd, Event, Lane, Progress, Result};

use crate::{
    Host, HostBuilder, Report,
    agenda::Agenda,
    network::{Clock, Obstacle, Shared},
};

/// Hosts within one process, and the links between them.
///
/// # Time
///
/// The clock of a [`new`](Self::new) fabric is virtual. It moves only in [`step`](Self::step),
/// [`settle`](Self::settle), [`advance`](Self::advance), [`run`](Self::run) and
/// [`wait`](Self::wait), so a test on one thread never blocks on an EVD itself. A
/// [`real_time`](Self::real_time) fabric runs like any other adapter, and those calls do nothing.
///
/// # Replay
///
/// On a virtual clock, with one thread, the same seed and the same calls give the same events at
/// the same times. Only endpoint ids, memory addresses and remote keys differ.
pub struct Fabric {
    pub(crate) shared: Arc<Shared>,
    /// The lanes that moving a virtual clock drives. `None` in real time.
    lanes: Option<Mutex<Arc<[Lane]>>>,
}

impl Fabric {
    /// An empty fabric on a virtual clock.
    pub fn new(seed: u64) -> Self {
        let shared = Shared::new(seed, Clock::Virtual(Duration::ZERO));
        Self { shared, lanes: Some(Mutex::default()) }
    }

    /// An empty fabric whose delays and timeouts take real time, for threads and blocking waits.
    pub fn real_time(seed: u64) -> Self {
        Self { shared: Shared::new(seed, Clock::Real(Instant::now())), lanes: None }
    }

    /// This process's real-time fabric for `seed`, which is the one that `sim:SEED` opens a host
    /// on. It lasts while anything uses it.
    pub fn global(seed: u64) -> Self {
        static FABRICS: Mutex<Vec<Weak<Shared>>> = Mutex::new(Vec::new());
        let mut fabrics = lock(&FABRICS);
        fabrics.retain(|fabric| fabric.strong_count() > 0);
        match fabrics.iter().filter_map(Weak::upgrade).find(|shared| shared.seed == seed) {
            Some(shared) => Self { shared, lanes: None },
            None => {
                let fabric = Self::real_time(seed);
                fabrics.push(Arc::downgrade(&fabric.shared));
                fabric
            }
        }
    }

    /// Adds a host with the default choices.
    ///
    /// # Errors
    ///
    /// As [`HostBuilder::open`].
    pub fn new_host(&self) -> Result<Host> {
        self.build_host().open()
    }

    /// Starts to describe a host.
    pub fn build_host(&self) -> HostBuilder<'_> {
        let progress = if self.lanes.is_some() { Progress::Manual } else { Progress::Automatic };
        HostBuilder::new(self, progress)
    }

    /// The address and GID of every host: the resolver of those that were given no other.
    pub fn table(&self) -> Arc<Table> {
        self.shared.table.clone()
    }

    /// Drives `lane` too when the virtual clock moves, as it does each host's first lane.
    ///
    /// The clock does not pass work that is due on any other lane, until the program has polled it.
    pub fn drive(&self, lane: &Lane) {
        if let Some(mut lanes) = self.lanes.as_ref().map(lock) {
            *lanes = lanes.iter().chain([lane]).cloned().collect();
        }
    }

    /// The time since the fabric was made, on its own clock.
    pub fn now(&self) -> Duration {
        self.shared.lock().now()
    }

    /// Lets the next thing happen, be it a timeout. Returns false if there is none.
    pub fn step(&self) -> bool {
        self.step_to(Agenda::next, Duration::MAX)
    }

    /// Runs until nothing is left to happen but timeouts. An attempt to connect that waits for its
    /// answer is still waiting afterwards.
    pub fn settle(&self) {
        while self.step_to(Agenda::next_traffic, Duration::MAX) {}
    }

    /// Runs for `time`.
    pub fn advance(&self, time: Duration) {
        let end = self.now().saturating_add(time);
        while self.step_to(Agenda::next, end) {}
        self.shared.lock().jump(end);
    }

    /// Runs until nothing is left to happen, jumping to each deadline.
    pub fn run(&self) {
        while self.step() {}
    }

    /// Runs until `evd` has an event, and takes it. `None` means that none will come.
    pub fn wait(&self, evd: &Evd) -> Option<Event> {
        loop {
            match evd.dequeue().ok()? {
                None if self.step() => {}
                event => return event,
            }
        }
    }

    fn step_to(&self, next: fn(&Agenda) -> Option<Duration>, end: Duration) -> bool {
        let Some(lanes) = self.lanes.as_ref().map(|lanes| lock(lanes).clone()) else {
            return false;
        };
        let poll = || lanes.iter().fold(false, |active, lane| active | lane.poll());
        if poll() {
            return true;
        }
        let mut network = self.shared.lock();
        let due = network.earliest(next).filter(|&due| due <= end);
        let moved = due.is_some_and(|due| network.jump(due));
        drop(network);
        if moved {
            poll();
        }
        moved
    }

    /// Holds back everything between two hosts, until [`release`](Self::release). No transfer
    /// fails for it, though a connect or a disconnect may time out.
    pub fn hold(&self, a: &Host, b: &Host) {
        self.set_link(a, b, Some(Obstacle::Hold));
    }

    /// Cuts the link between two hosts, until [`release`](Self::release). A request that it stops
    /// fails after [`RETRY_TIMEOUT`](crate::RETRY_TIMEOUT). An end with none notices nothing.
    pub fn partition(&self, a: &Host, b: &Host) {
        self.set_link(a, b, Some(Obstacle::Partition));
    }

    /// Ends a hold or a partition. What was stopped arrives, in order.
    pub fn release(&self, a: &Host, b: &Host) {
        self.set_link(a, b, None);
    }

    /// A host of some other fabric has no link here.
    fn set_link(&self, a: &Host, b: &Host, obstacle: Option<Obstacle>) {
        if [a, b].iter().all(|host| Arc::ptr_eq(&host.device.shared, &self.shared)) {
            self.shared.lock().set_link((a.device.host, b.device.host), obstacle);
        }
    }

    /// Starts to keep the raw reports that the fabric makes to the library about connections.
    pub fn record(&self) {
        self.shared.lock().reports.get_or_insert_default();
    }

    /// Takes the reports [recorded](Self::record) so far, in the order that they were made.
    pub fn take_reports(&self) -> Vec<Report> {
        self.shared.lock().reports.as_mut().map(std::mem::take).unwrap_or_default()
    }
}

impl fmt::Debug for Fabric {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Fabric(seed {} at {:?})", self.shared.seed, self.now())
    }
}

fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
