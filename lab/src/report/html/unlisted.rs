//! Recognises a report in a folder that has no manifest, such as one that was copied without its hidden files.

use std::time::Duration;

use super::{DEMO_SEAL, PLOTS, REPORT, Saved, render};
use crate::files::{Folder, read_regular};
use crate::results::RESULT;

const PAGE_START: &str = "<!DOCTYPE html><html lang=\"en\"><head><meta charset=\"utf-8\"><meta name=\"generator\" content=\"xorfabric\">";
const PAGE_END: &str = "</body></html>";
/// A page is written within this time after its plots. A page that is newer than that has been edited.
const WRITING_TIME: Duration = Duration::from_secs(60);

/// Returns the names of the files in `folder` that are recognisably a report's.
pub(crate) fn unlisted_report_files(folder: &Folder) -> Vec<String> {
    let read = |name: &str| read_regular(&folder.path().join(name));
    let mut names = Vec::new();
    if DEMO_SEAL.read(&folder.path().join(REPORT)).is_some() {
        names.push(REPORT.into());
    }
    // A file that the result reproduces byte for byte is certainly ours.
    let result = folder.path().join(RESULT);
    let saved = result.is_file().then(|| Saved::read(&result).ok()).flatten();
    for file in saved.and_then(|saved| render(&saved).ok()).into_iter().flatten() {
        if read(&file.name).is_some_and(|bytes| bytes == file.bytes) {
            names.push(file.name);
        }
    }
    names.extend(of_another_version(folder).into_iter().flatten());
    names
}

/// Returns the files of a report by another version, which draws a result differently. They are recognised by the page,
/// which has each plot inline and links to the plot's files.
fn of_another_version(folder: &Folder) -> Option<Vec<String>> {
    let read = |name: &str| String::from_utf8(read_regular(&folder.path().join(name))?).ok();
    let modified = |name: &str| folder.path().join(name).metadata().ok()?.modified().ok();
    let page =
        read(REPORT).filter(|page| page.starts_with(PAGE_START) && page.ends_with(PAGE_END))?;
    let page_time = modified(REPORT)?;

    let mut names = folder.entries(PLOTS);
    names.retain(|name| page.contains(&format!("href=\"{name}\"")));
    let plot_time = names.iter().filter_map(|name| modified(name)).min();
    if plot_time.is_some_and(|time| page_time > time + WRITING_TIME) {
        return None;
    }
    names.retain(|name| match name.ends_with(".svg") {
        true => read(name).is_some_and(|svg| page.contains(&format!("\">{svg}<figcaption>"))),
        // The page is written last.
        false => modified(name).is_some_and(|time| time <= page_time),
    });
    names.push(REPORT.into());
    Some(names)
}
