//! A job of `mpi`, live or on guests.
//!
//! Its first host runs `mpirun`. Each other host waits for one line from there, over the fabric, and runs it as sshd
//! would. As with rsh, that line must come from a port that only root can use.

use std::convert::Infallible;
use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;

use socket2::{Domain, Socket, Type};
use xorfabric_proto::{HostId, NodeId, address};

use super::Launcher;
use crate::Error;

/// The variable that names a folder of a program's own, which is removed after the run.
pub(crate) const SCRATCH: &str = "XORFABRIC_SCRATCH";

const AGENT: &str = "xorfabric-agent";
/// The ports that a run's jobs take in turn.
const PORTS: std::ops::Range<u16> = 600..1000;
/// How often the first host tries to reach another that does not listen yet, and the time between two tries.
const TRIES: usize = 1000;
const PAUSE: Duration = Duration::from_millis(10);

/// Returns what `host` runs for the job with this `number`, in which each of `hosts` runs `program`. `own` is the path
/// of this program.
pub(crate) fn words(
    own: PathBuf,
    number: usize,
    hosts: &[HostId],
    host: HostId,
    program: &[String],
) -> Vec<OsString> {
    let port = (PORTS.start + (number % PORTS.len()) as u16).to_string();
    let rest = if host == hosts[0] {
        let names: Vec<_> = hosts.iter().map(HostId::to_string).collect();
        [&["launch".into(), port, "--".into(), "--host".into(), names.join(",")], program].concat()
    } else {
        vec!["serve".into(), port, hosts[0].to_string()]
    };
    [own.into(), "mpi".into()].into_iter().chain(rest.into_iter().map(OsString::from)).collect()
}

/// Returns the variables for Open MPI's own programs on any host of a job. They keep their files in the scratch folder,
/// and find this program there as [`AGENT`], since its own path may have a space.
fn environment() -> Result<[(&'static str, OsString); 2], Error> {
    let scratch =
        std::env::var_os(SCRATCH).ok_or_else(|| Error::failed("only `run` starts a job"))?;
    std::os::unix::fs::symlink(std::env::current_exe()?, PathBuf::from(&scratch).join(AGENT))?;
    let path = [std::env::var_os("PATH").unwrap_or_default(), scratch.clone()].join(":".as_ref());
    Ok([("PATH", path), ("TMPDIR", scratch)])
}

fn place(host: &str, port: u16) -> Result<SocketAddr, Error> {
    let node = host.parse::<NodeId>().map_err(Error::failed)?;
    Ok((address::both(node)[0], port).into())
}

/// Replaces this process with `mpirun`, for the job that uses this `port`.
pub fn launch(port: u16, arguments: &[OsString]) -> Result<Infallible, Error> {
    let mut command = Launcher::find()?.command(&format!("{AGENT} mpi reach {port}"));
    Err(Error::during("run mpirun")(command.envs(environment()?).args(arguments).exec()))
}

/// Lets `host` run a `line` for the shell, and returns its exit code.
pub fn reach(port: u16, host: &str, line: OsString) -> Result<u8, Error> {
    let place = place(host, port)?;
    let connect = || {
        let socket = Socket::new(Domain::IPV4, Type::STREAM, None)?;
        socket.set_reuse_address(true)?;
        socket.bind(&SocketAddr::from(([0; 4], port)).into())?;
        socket.connect(&place.into()).map(|()| TcpStream::from(socket))
    };
    let mut connected = connect();
    for _ in 0..TRIES {
        if connected.as_ref().is_err_and(|error| error.kind() == io::ErrorKind::ConnectionRefused) {
            std::thread::sleep(PAUSE);
            connected = connect();
        }
    }
    let ask = |mut stream: TcpStream| {
        stream.write_all(&line.into_vec())?;
        stream.shutdown(Shutdown::Write)?;
        let mut code = [0];
        stream.read_exact(&mut code).map(|()| code[0])
    };
    connected.and_then(ask).map_err(Error::during(format!("reach {host}")))
}

/// Runs the one line that the job's `first` host sends to this `port`.
pub fn serve(port: u16, first: &str) -> Result<(), Error> {
    let (environment, first) = (environment()?, place(first, port)?);
    let listener = TcpListener::bind(SocketAddr::from(([0; 4], port)))
        .map_err(Error::during("wait for mpirun"))?;
    let mut stream = loop {
        let (stream, from) = listener.accept()?;
        if from == first {
            break stream;
        }
    };
    let mut line = Vec::new();
    stream.read_to_end(&mut line)?;
    let mut shell = Command::new("/bin/sh");
    let status = shell
        .arg("-c")
        .arg(OsString::from_vec(line))
        .envs(environment)
        .stdin(Stdio::null())
        .status()?;
    // `mpirun` may have ended, and stopped listening.
    let _ = stream.write_all(&[status.code().map_or(u8::MAX, |code| code as u8)]);
    Ok(())
}
