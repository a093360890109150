//! The verbs that print a file for another program.

use clap::{Args, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;
use xorfabric_lab::{Error, Registry, print, print_json, scenario_schema};

use super::Arguments;

/// Print the Wireshark dissector for INT and xorfabric's own frames
#[derive(Args)]
pub(crate) struct Dissector;

impl Dissector {
    pub(super) fn run(self, _: &Registry) -> Result<(), Error> {
        print(include_str!("../../deploy/xorfabric.lua"))
    }
}

/// Print the JSON Schema of scenario files, for editors
#[derive(Args)]
pub(crate) struct Schema;

impl Schema {
    pub(super) fn run(self, registry: &Registry) -> Result<(), Error> {
        print_json(&scenario_schema(registry))
    }
}

/// Print the completions for a shell
#[derive(Args)]
pub(crate) struct Completions {
    /// The shell
    shell: Shell,
}

/// The command without the verbs that only it calls.
fn public() -> clap::Command {
    let all = Arguments::command();
    let verbs = all.get_subcommands().filter(|verb| !verb.is_hide_set()).cloned();
    clap::Command::new("xorfabric")
        .version(env!("CARGO_PKG_VERSION"))
        .args(all.get_arguments().cloned())
        .subcommands(verbs)
}

impl Completions {
    pub(super) fn run(self, _: &Registry) -> Result<(), Error> {
        let mut script = Vec::new();
        clap_complete::generate(self.shell, &mut public(), "xorfabric", &mut script);
        print(String::from_utf8_lossy(&script))
    }
}

/// Print the man page
#[derive(Args)]
pub(crate) struct ManPage;

impl ManPage {
    pub(super) fn run(self, _: &Registry) -> Result<(), Error> {
        let (whole, mut page) = (Man::new(Arguments::command()), Vec::new());
        whole.render_title(&mut page)?;
        whole.render_name_section(&mut page)?;
        whole.render_synopsis_section(&mut page)?;
        whole.render_description_section(&mut page)?;
        whole.render_options_section(&mut page)?;
        page.extend(b".SH COMMANDS\n");
        for verb in public().get_subcommands() {
            let title = format!("xorfabric {}", verb.get_name());
            let (own, mut text) =
                (Man::new(verb.clone().bin_name(&title).disable_help_flag(true)), Vec::new());
            own.render_synopsis_section(&mut text)?;
            own.render_description_section(&mut text)?;
            own.render_options_section(&mut text)?;
            // Its sections become the paragraphs of one.
            let text = String::from_utf8_lossy(&text);
            let lines = text.lines().map(|line| {
                if line.starts_with(".SH") { ".PP\n".into() } else { format!("{line}\n") }
            });
            page.extend(format!(".SS \"{title}\"\n{}", lines.collect::<String>()).bytes());
        }
        whole.render_extra_section(&mut page)?;
        print(String::from_utf8_lossy(&page).replace(".SH EXTRA", ".SH \"EXIT STATUS\""))
    }
}
