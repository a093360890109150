//! `report.html`: one file with its plots inline, made from a result alone. Each plot is also an SVG and a CSV file.
//!
//! All markup is made by `maud`, which escapes every name.

mod axis;
mod chart;
mod figure;
mod latency;
mod layout;
mod map;
mod missing;
mod over_time;
mod page;
mod paused;
mod saved;
mod series;
mod slowdowns;
mod sweeps;
mod tails;
mod unlisted;

use std::collections::BTreeSet;
use std::io;
use std::path::{Path, PathBuf};

use self::page::Page;
use self::saved::Saved;
pub(crate) use self::unlisted::unlisted_report_files;
use crate::Error;
use crate::files::{Draft, Folder, Seal};
use crate::results::{RESULT, Results};

pub(crate) const REPORT: &str = "report.html";
const PLOTS: &str = "plots";
/// The prefixes of plot names that end in a traffic's name. `RUN_PLOTS` has the prefixes of names that
/// end in a run's number.
const TRAFFIC_PLOTS: [&str; 4] = ["tail-", "latency-", "sweep-", "slowdown-"];
const RUN_PLOTS: [&str; 2] = ["map-", "time-"];
/// The value of the `generator` meta tag in a report of the demo.
const DEMO_MARK: &str = "xorfabric demo";
/// The demo's report in the working folder has no manifest, so it ends in its own hash.
const DEMO_SEAL: Seal = Seal { before: "<!-- sha256 ", after: " --></html>" };

/// One file of a report.
struct ReportFile {
    /// The file's path, relative to the result's folder.
    name: String,
    bytes: Vec<u8>,
}

/// Returns the files of the report of `saved`. The page comes last, since it links to the others.
fn render(saved: &Saved) -> io::Result<Vec<ReportFile>> {
    let page = Page::new(saved, true);
    let mut files = Vec::new();
    for figure in page.figures {
        let stem = format!("{PLOTS}/{}", figure.name);
        files.push(ReportFile { name: format!("{stem}.csv"), bytes: figure.csv()? });
        files.push(ReportFile { name: format!("{stem}.svg"), bytes: figure.svg.0.into() });
    }
    files.push(ReportFile { name: REPORT.into(), bytes: page.html.into() });
    Ok(files)
}

/// Returns the names in `folder` that a report may need, before its runs are done and its plots are known.
pub(crate) fn possible_report_files(
    folder: &Folder,
    traffic_names: &BTreeSet<String>,
) -> Vec<String> {
    let endings: Vec<_> =
        traffic_names.iter().map(|name| format!("-{}", figure::slug(name))).collect();
    let is_plot = |stem: &str| {
        let starts_with = |kinds: &[&str]| kinds.iter().any(|kind| stem.starts_with(kind));
        let has_number = stem.rsplit('-').next().is_some_and(|end| end.parse::<usize>().is_ok());
        stem == paused::NAME
            || starts_with(&RUN_PLOTS) && has_number
            || starts_with(&TRAFFIC_PLOTS) && endings.iter().any(|ending| stem.ends_with(ending))
    };
    let mut names = folder.entries(PLOTS);
    names.retain(|name| {
        let stem = name.strip_suffix(".svg").or(name.strip_suffix(".csv"));
        stem.and_then(|stem| stem.rsplit('/').next()).is_some_and(is_plot)
    });
    // Any plot's name shows whether `plots` is a folder.
    names.extend([REPORT.into(), format!("{PLOTS}/map-1.svg")]);
    names
}

/// Writes the report of the result in `folder` there, with its plots, and returns its path.
pub fn rebuild_report(folder: &Path) -> Result<PathBuf, Error> {
    let folder = if folder.ends_with(RESULT) && folder.is_file() {
        folder.parent().unwrap_or(folder)
    } else if folder.is_file() {
        let remedy = format!("put it into a folder as {RESULT}, and give that folder");
        return Err(Error::bad_input(format!("{} is a file", folder.display()), remedy));
    } else {
        folder
    };
    // Locking would create a folder that is missing.
    let result = folder.join(RESULT);
    result.metadata().map_err(|error| saved::unreadable(&result, error))?;
    write_report(&mut lock_result_folder(folder)?).map(|_| folder.join(REPORT))
}

/// Replaces the report in a locked `folder` as a whole, and returns its path.
pub(crate) fn write_report(folder: &mut Folder) -> Result<PathBuf, Error> {
    let files = render(&Saved::read(&folder.path().join(RESULT))?)?;
    let old_plots = folder.written().filter(|name| Path::new(name).starts_with(PLOTS));
    let obsolete: Vec<_> = [REPORT].into_iter().chain(old_plots).map(String::from).collect();
    folder.check_replaceable(&obsolete)?;
    let draft = |file: &ReportFile| {
        Draft::write(folder.path(), &file.name, |out| out.write_all(&file.bytes))
    };
    let drafts = files.iter().map(draft).collect::<Result<_, _>>()?;
    folder.commit(&obsolete, drafts)?;
    Ok(folder.path().join(REPORT))
}

/// Writes the report of the demo's `results` into the working folder. Only an unedited report of the demo is replaced.
pub(crate) fn write_demo(results: &Results) -> Result<PathBuf, Error> {
    let folder = Folder::lock(Path::new("."))?;
    if folder.has(RESULT) || Folder::has_manifest(folder.path()) {
        return Err(Error::failed("the working folder holds another result"));
    }
    let saved = serde_json::to_vec(results).and_then(|json| serde_json::from_slice(&json));
    let html = Page::new(&saved.map_err(Error::failed)?, false).html;
    DEMO_SEAL.write(folder.path(), REPORT, html.strip_suffix("</html>").unwrap_or(&html))?;
    Ok(REPORT.into())
}

/// Locks the folder of a result. If it has no manifest, the files that are recognisably a result's count as ours.
pub(crate) fn lock_result_folder(path: &Path) -> Result<Folder, Error> {
    let mut folder = Folder::lock(path)?;
    if !Folder::has_manifest(folder.path()) {
        let mut names = crate::results::unlisted::result_files(&folder.path().join(RESULT));
        names.extend(unlisted_report_files(&folder));
        names.iter().for_each(|name| folder.adopt(name));
    }
    Ok(folder)
}
