//! What a guest's init does to make the guest a host of the fabric.

use std::ffi::CString;
use std::path::{Path, PathBuf};
use std::{fs, io};

use futures_util::TryStreamExt;
use rtnetlink::LinkUnspec;
use rustix::fs::{CWD, FileType, Mode};
use rustix::mount::{self, MountFlags};
use rustix::process::{Pid, Signal};
use rustix::time::{ClockId, Timespec};
use serde::{Deserialize, Serialize};
use xorfabric_proto::table::Tables;
use xorfabric_proto::{HostId, PortId, address};

use super::{SHARED_FOLDER, SHARED_IN_JAIL, sys};
use crate::blueprint::{Blueprint, HOST_INTERFACE, HostAddress};
use crate::{during, netlink};

/// The date at time zero in every guest, as seconds since 1970: the start of 2030. A fixed date keeps runs alike, and
/// this one is later than the files that a guest sees.
const DATE: i64 = 1_893_456_000;

fn mount_new(kind: &str, target: &str, options: &str) -> io::Result<()> {
    fs::create_dir_all(target)?;
    mount::mount(kind, target, kind, MountFlags::empty(), &*CString::new(options)?)
        .map_err(during(format!("mount {kind} on {target}")))
}

/// Mounts the shared folder and the kernel's own file systems, and makes `/tmp` writable. From then on, a program that
/// reads the TSC needs the [`Tracer`](super::Tracer).
pub fn mount_files() -> io::Result<()> {
    mount_new("hostfs", SHARED_FOLDER, SHARED_IN_JAIL)?;
    // The jail waits for this call, and makes no FIFO.
    let _ =
        rustix::fs::mknodat(CWD, format!("{SHARED_FOLDER}/trap"), FileType::Fifo, Mode::empty(), 0);
    mount_new("proc", "/proc", "")?;
    mount_new("sysfs", "/sys", "")?;
    mount_new("tmpfs", "/dev/shm", "")?;
    mount_new("devpts", "/dev/pts", "")?;
    for (name, target) in [("fd", ""), ("stdin", "/0"), ("stdout", "/1"), ("stderr", "/2")] {
        std::os::unix::fs::symlink(format!("/proc/self/fd{target}"), format!("/dev/{name}"))?;
    }
    // Programs expect to write to /tmp, and the user may keep files there. So the changes lie over them, in memory.
    mount_new("tmpfs", "/dev/.tmp", "")?;
    ["/dev/.tmp/upper", "/dev/.tmp/work"].into_iter().try_for_each(fs::create_dir)?;
    rustix::fs::chmod("/dev/.tmp/upper", Mode::from_raw_mode(0o1777))?;
    mount_new("overlay", "/tmp", "lowerdir=/tmp,upperdir=/dev/.tmp/upper,workdir=/dev/.tmp/work")
}

/// Makes `folder` the working folder. It is read-only even beneath `/tmp`, so that no file seems to be written there.
pub fn enter_folder(folder: &Path) -> io::Result<()> {
    if folder.parent().is_some_and(|parent| parent.starts_with("/tmp")) {
        let path = CString::new(folder.as_os_str().as_encoded_bytes())?;
        mount::mount("hostfs", folder, "hostfs", MountFlags::RDONLY, &*path)?;
    }
    std::env::set_current_dir(folder)
}

/// All processes that descend from one thread, including daemons. They are known by a UTS namespace of their own.
pub struct Family(PathBuf);

impl Family {
    /// Founds the family of the processes that the calling thread starts from now on.
    pub fn found() -> io::Result<Self> {
        crate::sys::unshare(rustix::thread::UnshareFlags::NEWUTS)?;
        fs::read_link("/proc/thread-self/ns/uts").map(Self)
    }

    /// Kills all processes of the family.
    pub fn kill(&self) -> io::Result<()> {
        for entry in fs::read_dir("/proc")?.flatten() {
            let id = entry.file_name().to_str().and_then(|name| Pid::from_raw(name.parse().ok()?));
            if let Some(id) = id.filter(|_| {
                fs::read_link(entry.path().join("ns/uts")).is_ok_and(|own| own == self.0)
            }) {
                let _ = rustix::process::kill_process(id, Signal::KILL);
            }
        }
        Ok(())
    }
}

/// Makes all random numbers of the guest follow from `seed`.
pub fn seed_random_numbers(seed: u64) -> io::Result<()> {
    sys::add_entropy(&fs::File::open("/dev/urandom")?, seed).map_err(during("seed random numbers"))
}

/// Sets the date to that of time zero.
pub fn set_date() -> io::Result<()> {
    Ok(rustix::time::clock_settime(ClockId::Realtime, Timespec { tv_sec: DATE, tv_nsec: 0 })?)
}

/// Tells the simulator this number, through the calendar.
pub fn broadcast(number: u64) -> io::Result<()> {
    fs::write("/sys/kernel/um-ext-time/bc-message", number.to_string())
}

/// Lets the calling thread run before the guest's programs, and wake on time.
pub fn run_first() -> io::Result<()> {
    sys::take_priority()
}

/// A guest's place in the fabric.
#[derive(Serialize, Deserialize)]
pub struct Network {
    host: HostId,
    mtu: u32,
    address: HostAddress,
}

impl Network {
    /// Returns the place of `host` in a fabric with these `tables`.
    pub fn of(tables: &Tables, host: HostId) -> Self {
        let address = HostAddress::of(tables, host, tables.common.carries_ipv6());
        Self {
            host,
            mtu: tables.common.host_mtu as u32,
            address: HostAddress { offload: true, ..address },
        }
    }

    /// Gives the guest its name, the files of `etc`, and its addresses and routes.
    pub fn configure(&self, etc: &Path) -> io::Result<()> {
        crate::exec::take_name(self.host.into(), etc)?;
        let index = netlink::connected(async |handle| {
            let link = handle
                .link()
                .get()
                .match_name(HOST_INTERFACE.to_owned())
                .execute()
                .try_next()
                .await?;
            let index = link.map_or(0, |link| link.header.index);
            let mac = address::mac(self.host.into(), PortId::new(0));
            let settings = LinkUnspec::new_with_index(index).mtu(self.mtu).address(mac.to_vec());
            handle.link().set(settings.build()).execute().await.map(|()| index)
        });
        let interfaces = vec![index.map_err(during("set up the NIC"))?];
        let blueprint =
            Blueprint { veths: Vec::new(), interfaces, host: Some(self.address.clone()) };
        netlink::configure(&blueprint)?;
        netlink::address_host(&blueprint)
    }
}
