//! A program of `command` or `mpi` on one host: what is run, live or in a guest, and what comes of it.

use std::ffi::OsString;
use std::io::{self, Read};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group, test_kill_process_group};
use serde::{Deserialize, Serialize};
use xorfabric_proto::{HostId, NodeId, Time};

use super::TrafficResult;
use crate::files::label_for;
use crate::scenario::Kind;
use crate::{Case, mpi, program};

/// The most bytes that are kept of a program's standard output, and of its standard error.
pub(crate) const KEPT_BYTES: u64 = 16 << 20;
/// How long a program is given to end, once it is asked to.
pub(crate) const STOP_GRACE: Duration = Duration::from_secs(1);

/// The variable that names a program's folder for the files to keep.
const OUT: &str = "XORFABRIC_OUT";
/// The most bytes that a run keeps of all those folders.
pub(crate) const MOST_FILE_BYTES: u64 = 256 << 20;
/// The limits on what is kept of one folder.
const MOST_FILES: usize = 1000;
const DEEPEST_FILE: usize = 8;
const LONGEST_NAME: usize = 200;

#[derive(Clone, Serialize, Deserialize)]
pub(crate) struct Program {
    pub(crate) stream: usize,
    pub(crate) host: HostId,
    pub(crate) start: Time,
    pub(crate) stop: Time,
    /// The program and its arguments.
    pub(crate) words: Vec<OsString>,
}

/// The files that a program has left to be kept.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub(crate) struct KeptFiles {
    /// The relative path and the content of each file.
    pub(crate) all: Vec<(String, Vec<u8>)>,
    /// The number of entries that are past a limit, or are no regular file.
    pub(crate) left_out: usize,
}

/// The exit status and the output of a program on one host.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct Ended {
    pub(crate) host: NodeId,
    pub(crate) exit_code: Option<i32>,
    pub(crate) signal: Option<i32>,
    /// Whether the program was still running when its time was over.
    pub(crate) stopped: bool,
    pub(crate) stdout: String,
    pub(crate) stderr: String,
    /// The bytes of output that were left out of `stdout` and `stderr`.
    pub(crate) omitted_bytes: u64,
    /// These are taken out before the result is written.
    #[serde(default, rename = "kept_files", skip_serializing_if = "KeptFiles::is_empty")]
    pub(crate) files: KeptFiles,
}

impl KeptFiles {
    /// Leaves out the files that do not fit in `room` bytes, and takes the others from it.
    pub(crate) fn fit(&mut self, room: &mut u64) {
        let count = self.all.len();
        self.all.retain(|(_, bytes)| {
            room.checked_sub(bytes.len() as u64).map(|left| *room = left).is_some()
        });
        self.left_out += count - self.all.len();
    }

    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl Program {
    /// Returns all programs that a run of `case` starts.
    pub(crate) fn all(case: &Case) -> io::Result<Vec<Self>> {
        let (mut all, mut jobs) = (Vec::new(), 0);
        for (index, stream) in
            case.streams.iter().enumerate().filter(|(_, own)| own.start < own.stop)
        {
            let Kind::Command { words, is_mpi } = &stream.kind else { continue };
            let hosts: Vec<_> = stream.senders.iter().map(|sender| sender.host).collect();
            for &host in &hosts {
                let words = match is_mpi {
                    true => mpi::words(program::own()?, jobs, &hosts, host, words),
                    false => words.iter().map(OsString::from).collect(),
                };
                all.push(Self {
                    stream: index,
                    host,
                    start: stream.start,
                    stop: stream.stop,
                    words,
                });
            }
            jobs += usize::from(*is_mpi);
        }
        Ok(all)
    }

    /// Returns the variables that a program has beside the user's, whose `PATH` is `path`.
    pub(crate) fn environment(
        path: Option<OsString>,
        out: &Path,
        scratch: &Path,
    ) -> io::Result<[(&'static str, OsString); 3]> {
        let mut path: Vec<_> = std::env::split_paths(&path.unwrap_or_default()).collect();
        path.extend(std::env::current_exe()?.parent().map(PathBuf::from));
        let path = std::env::join_paths(path).map_err(io::Error::other)?;
        Ok([("PATH", path), (OUT, out.into()), (mpi::SCRATCH, scratch.into())])
    }

    /// Asks a program's process `group` to end, and kills what is left of it after [`STOP_GRACE`]. A shell ends at once,
    /// so the whole group is waited for. `reap` must remove those of its processes that have ended.
    pub(crate) fn stop(group: Pid, mut reap: impl FnMut()) {
        const LOOKS: u32 = 200;
        let _ = kill_process_group(group, Signal::TERM);
        for _ in 0..LOOKS {
            reap();
            if test_kill_process_group(group).is_err() {
                return;
            }
            std::thread::sleep(STOP_GRACE / LOOKS);
        }
        let _ = kill_process_group(group, Signal::KILL);
    }

    /// Replaces the `results` of all streams of programs.
    pub(crate) fn report(
        case: &Case,
        mut ended: Vec<(usize, Ended)>,
        results: &mut [TrafficResult],
    ) {
        ended.retain(|(stream, _)| *stream < results.len());
        ended.sort_by_key(|(_, ended)| ended.host);
        for (stream, result) in case.streams.iter().zip(&mut *results) {
            if matches!(stream.kind, Kind::Command { .. }) {
                *result = TrafficResult { commands: Some(Vec::new()), ..TrafficResult::default() };
            }
        }
        for (index, ended) in ended {
            let (stream, result) = (&case.streams[index], &mut results[index]);
            let commands = result.commands.get_or_insert_default();
            // `mpirun` has the output of all ranks. The other hosts only add their files, and any complaint of a daemon.
            let is_mpi = matches!(stream.kind, Kind::Command { is_mpi: true, .. });
            if is_mpi && ended.host == stream.senders[0].host.into() {
                commands.insert(0, ended);
            } else if !(is_mpi && ended.stderr.is_empty() && ended.files.is_empty()) {
                commands.push(ended);
            }
        }
    }
}

/// Reads the regular files beneath `folder`, whose program has ended, and takes their bytes from `room`. No link is
/// followed.
pub(crate) fn collect_files(folder: &Path, room: &mut u64) -> KeptFiles {
    let mut kept = KeptFiles::default();
    let mut pending = vec![(folder.to_owned(), Vec::<String>::new())];
    while let Some((path, names)) = pending.pop() {
        let Ok(found) = path.symlink_metadata() else { continue };
        if found.is_dir() && names.len() < DEEPEST_FILE {
            let mut entries: Vec<_> = path
                .read_dir()
                .into_iter()
                .flatten()
                .flatten()
                .map(|own| own.file_name())
                .collect();
            entries.sort();
            pending.extend(entries.into_iter().rev().map(|name| {
                let label = label_for(
                    &name.as_encoded_bytes().escape_ascii().to_string(),
                    "=,._-+",
                    LONGEST_NAME,
                );
                (path.join(name), [&names[..], &[label]].concat())
            }));
            continue;
        }
        let (mut bytes, fits) = (Vec::new(), found.len() <= *room && kept.all.len() < MOST_FILES);
        let mut read = || std::fs::File::open(&path)?.take(found.len()).read_to_end(&mut bytes);
        if found.is_file() && fits && !names.is_empty() && read().is_ok() {
            *room -= found.len();
            kept.all.push((names.join("/"), bytes));
        } else {
            kept.left_out += 1;
        }
    }
    kept
}
