//! A fabric on the wall clock, with two threads beside it. One manages its faults. The other waits for the daemon, so
//! that a slow daemon delays nothing else.

use std::io;
use std::sync::mpsc::{self, Receiver, Sender};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::thread::{Builder, JoinHandle};

use xorfabric_proto::Time;
use xorfabric_proto::faults::Report;

use super::bell::{Bell, Wake};
use crate::engine::fabric::Fabric;
use crate::engine::faults::Daemon;
use crate::engine::shards::Shards;

/// The shortest sleep of the fault manager's thread, which limits how often its timers make it ask the shards.
const SHORTEST_SLEEP: Time = Time::micros(100);
/// The stack size in bytes of the thread that asks the daemon. The proof of new tables follows each path by recursion.
const DAEMON_STACK: usize = 16 << 20;

type AnyFabric = Fabric<dyn Shards + Send>;

/// A [`Fabric`] of threads or of processes, which any thread may use. Dropping it drops the shards.
pub struct LiveFabric {
    fabric: Arc<Mutex<AnyFabric>>,
    bell: Bell,
    manager: Option<JoinHandle<()>>,
}

impl LiveFabric {
    /// Starts managing the faults of `fabric`, whose shards ring the `bell`. The `daemon` answers faults with new
    /// tables.
    pub fn start(
        fabric: Fabric<impl Shards + Send + 'static>,
        mut daemon: Daemon,
        (bell, wakes): (Bell, Receiver<Wake>),
    ) -> io::Result<Self> {
        let (to_daemon, reports) = mpsc::channel::<Report>();
        let own_bell = bell.clone();
        Builder::new().name("daemon client".into()).stack_size(DAEMON_STACK).spawn(move || {
            reports.iter().for_each(|report| own_bell.ring(Wake::Update(daemon(&report).ok())));
        })?;
        let fabric: Arc<Mutex<AnyFabric>> = Arc::new(Mutex::new(fabric));
        let own = fabric.clone();
        let manager = Builder::new()
            .name("faults".into())
            .spawn(move || manage_faults(&own, &wakes, &to_daemon))?;
        Ok(Self { fabric, bell, manager: Some(manager) })
    }

    /// Returns the fabric, to read it or to add flows. It fails if a thread of the engine has panicked.
    pub fn lock(&self) -> io::Result<MutexGuard<'_, AnyFabric>> {
        let fabric = self.fabric.lock().ok().filter(|fabric| fabric.shards.is_alive());
        fabric.ok_or_else(|| io::Error::other("the engine has stopped"))
    }

    /// Lets `change` change the fabric's faults, links or tables, and wakes the fault manager to act on that.
    pub fn change(&self, change: impl FnOnce(&mut AnyFabric)) -> io::Result<()> {
        change(&mut *self.lock()?);
        self.bell.ring(Wake::Change);
        Ok(())
    }
}

impl Drop for LiveFabric {
    fn drop(&mut self) {
        self.bell.ring(Wake::Stop);
        // A panic of the fault manager's thread has been printed.
        let _ = self.manager.take().map(JoinHandle::join);
    }
}

fn manage_faults(fabric: &Mutex<AnyFabric>, wakes: &Receiver<Wake>, to_daemon: &Sender<Report>) {
    let mut idle_time = Time::NEVER;
    loop {
        let wake = wakes.recv_timeout(idle_time.clamp(SHORTEST_SLEEP, Time::LONGEST).into());
        let mut fabric = fabric.lock().unwrap_or_else(PoisonError::into_inner);
        match wake {
            Ok(Wake::Stop) => return,
            _ if !fabric.shards.is_alive() => return,
            Ok(Wake::Update(update)) => fabric.on_update(update),
            Ok(Wake::Change) | Err(_) => {}
        }
        if let Some(report) = fabric.manage_faults() {
            // The daemon's client thread ends only after this one, or by a panic that has been printed.
            let _ = to_daemon.send(report);
        }
        idle_time = fabric.fault_idle_time();
    }
}
