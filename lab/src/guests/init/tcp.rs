//! The flows over the kernel's TCP that start or end in a guest.

use rustix::time::{
    ClockId, Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, clock_gettime,
    timerfd_create, timerfd_settime,
};
use xorfabric_proto::Time;

use super::{Init, report};
use crate::Error;
use crate::guests::plan::Event;
use crate::traffic::Tcp;

/// Generates the flows, and reports on each as it ends, and on the rest at the end. Other hosts' flows are served for good.
///
/// Each read of the clock adds to a flow's FCT, so there is one for each socket that is ready, and no timeout.
pub(super) fn generate(init: &Init, mut tcp: Tcp) -> Result<(), Error> {
    let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)
        .map_err(std::io::Error::from)?;
    tcp.wake_on(&timer)?;
    let origin = *init.origin.wait();
    let clock = || Time::from(origin.elapsed());
    let (mut now, raw) = (clock(), clock_gettime(ClockId::Monotonic));
    let raw_origin = Time::from(std::time::Duration::try_from(raw).map_err(Error::failed)?) - now;

    let (duration, mut alarm) = (init.plan.tcp.duration, Time::ZERO);
    while now < duration || now < init.plan.end && tcp.is_sending() {
        while tcp.next_due() <= now {
            tcp.start_next()?;
        }
        let next = tcp.next_due().min(if now < duration { duration } else { init.plan.end });
        if std::mem::replace(&mut alarm, next) != next {
            let it_value = Timespec::try_from(std::time::Duration::from(raw_origin + next))
                .map_err(Error::failed)?;
            let setting = Itimerspec { it_interval: Timespec::default(), it_value };
            timerfd_settime(&timer, TimerfdTimerFlags::ABSTIME, &setting)
                .map_err(std::io::Error::from)?;
        }
        tcp.serve_ready(None, || {
            now = clock();
            now
        })?;
        // The guest may yet be lost.
        tcp.take_ended().into_iter().try_for_each(|part| report(&Event::Tcp(part)))?;
    }
    report(&Event::Tcp(tcp.part()))?;
    init.finish_one()?;
    loop {
        tcp.serve_ready(None, clock)?;
    }
}
