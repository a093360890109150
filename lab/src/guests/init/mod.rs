//! The init of a guest. It makes the guest a host of the fabric, and then runs the host's programs and TCP flows.
//!
//! Whatever it does takes virtual time only if it reads the clock, sleeps, or makes a system call that fails.

mod programs;
mod system;
mod tcp;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::process::ExitStatus;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Mutex, OnceLock, mpsc};
use std::thread::{self, Scope};
use std::time::{Duration, Instant};

use xorfabric_deploy::guest::{self, Polling, SHARED_FOLDER, Tracer, TracerEvent};
use xorfabric_deploy::{Namespaces, lock};

use super::plan::{EVENTS, Event, IDLE, PLAN, Plan, READY};
use crate::Error;
use crate::results::VERSION;
use crate::traffic::Tcp;

/// The virtual time in which the guest's threads get ready, and its kernel announces its addresses. It is also the
/// uptime at time zero, and some programs, such as Open MPI, take one of 0 seconds for none.
const SETTLE: Duration = Duration::from_secs(10);

/// What the threads of init share.
struct Init {
    plan: Plan,
    tracer: Tracer,
    /// Time zero of the run.
    origin: OnceLock<Instant>,
    /// For the process of each program, who waits for it to end.
    waiting: Mutex<BTreeMap<u32, mpsc::Sender<ExitStatus>>>,
    /// The number of programs that have yet to end, and one more for TCP flows.
    unfinished: AtomicUsize,
}

fn shared(name: &str) -> PathBuf {
    Path::new(SHARED_FOLDER).join(name)
}

fn report(event: &Event) -> Result<(), Error> {
    static LOG: Mutex<Option<File>> = Mutex::new(None);
    let (line, mut log) = (serde_json::to_string(event).map_err(Error::failed)? + "\n", lock(&LOG));
    let file = log.take().map_or_else(|| File::create(shared(EVENTS)), Ok)?;
    Ok(log.insert(file).write_all(line.as_bytes())?)
}

/// Ends the guest, since its kernel panics when init exits.
fn end(event: &Event) -> ! {
    let _ = report(event);
    std::process::exit(1)
}

/// Runs `work` on a thread of its own. If that fails, the guest ends.
fn spawn<'scope>(
    scope: &'scope Scope<'scope, '_>,
    work: impl FnOnce() -> Result<(), Error> + Send + 'scope,
) {
    scope.spawn(|| work().unwrap_or_else(|error| end(&Event::Failed(error))));
}

/// Runs this process as the init of a guest. Only a guest's kernel starts it.
pub fn serve_init() -> Result<(), Error> {
    // The first process of a container is no guest's init.
    if !rustix::process::getpid().is_init() || std::env::current_exe().is_ok() {
        return Err(Error::failed("only a guest's kernel starts its init"));
    }
    rustix::stdio::dup2_stderr(File::options().write(true).open("/dev/kmsg")?)
        .map_err(std::io::Error::from)?;
    guest::mount_files()?;
    let Err(error) = run();
    end(&Event::Failed(error))
}

fn run() -> Result<std::convert::Infallible, Error> {
    let plan: Plan = serde_json::from_slice(&fs::read(shared(PLAN))?)
        .map_err(Error::during("read the guest's plan"))?;
    if plan.version != VERSION {
        return Err(Error::failed(format!(
            "the `xorfabric` on the path is of release {VERSION}, not {}",
            plan.version
        )));
    }
    system::prepare(&plan)?;
    report(&Event::Booted(rustix::system::uname().release().to_string_lossy().into()))?;
    let namespaces = Namespaces::existing(&[(plan.host.into(), None)])?;
    let tcp =
        (!plan.tcp.is_empty()).then(|| Tcp::open(plan.tcp.clone(), &namespaces)).transpose()?;
    let init = &Init {
        unfinished: AtomicUsize::new(plan.programs.len() + usize::from(tcp.is_some())),
        plan,
        tracer: Tracer::new()?,
        origin: OnceLock::new(),
        waiting: Mutex::default(),
    };
    // Once a thread is filtered, it could not even wake the one that serves the filter.
    let polling = &Mutex::new(None);
    thread::scope(|scope| {
        spawn(scope, || {
            guest::run_first()?;
            loop {
                thread::sleep(SETTLE / 10);
                let Some(polling): Option<Polling> = lock(polling).take() else { continue };
                return Ok(polling.serve()?);
            }
        });
        spawn(scope, move || {
            let installed = Polling::install(init.plan.syscall_cost.into())?;
            *lock(polling) = Some(installed);
            for program in &init.plan.programs {
                spawn(scope, move || programs::run(init, program, scope));
            }
            tcp.map_or(Ok(()), |tcp| tcp::generate(init, tcp))
        });
        end(&init.supervise().unwrap_or_else(Event::Failed))
    })
}

impl Init {
    /// Starts the run, and then traces its programs. Returns only why the guest must end.
    fn supervise(&self) -> Result<Event, Error> {
        guest::run_first()?;
        thread::sleep(SETTLE);
        guest::broadcast(READY)?;
        // This is the first step of the clock after the broadcast.
        let origin = Instant::now();
        guest::set_date()?;
        self.origin.get_or_init(|| origin);
        loop {
            match self.tracer.next()? {
                TracerEvent::Ended(id, status) => {
                    let waiter = lock(&self.waiting).remove(&id);
                    waiter.into_iter().for_each(|waiter| _ = waiter.send(status));
                }
                TracerEvent::Stuck(name) => return Ok(Event::Stuck(name)),
            }
        }
    }

    /// Notes that a program or the TCP flows have ended, and tells the simulator once all have.
    fn finish_one(&self) -> Result<(), Error> {
        if self.unfinished.fetch_sub(1, Ordering::Relaxed) == 1 {
            guest::broadcast(IDLE)?;
        }
        Ok(())
    }
}
