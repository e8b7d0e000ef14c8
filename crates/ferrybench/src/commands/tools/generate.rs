//! `ferry generate`: writes man pages and shell completions from the clap definitions of the programs.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::Command;
use clap_complete::{Generator, Shell};
use clap_mangen::Man;

use crate::commands::benchmarks::VERSION;
use crate::output::{self, OutputFile};
use crate::shutdown::failure::Failure;

#[derive(clap::Args)]
pub(crate) struct GenerateArgs {
    /// Data directory to install into, such as ~/.local/share
    #[arg(short, long, value_name = "DIR")]
    out: PathBuf,
}

pub(super) fn run(arguments: &GenerateArgs, programs: Vec<Command>) -> Result<(), Failure> {
    for program in programs {
        let name = program.get_name().to_owned();
        let mut program = program.bin_name(&name).display_name(&name).no_binary_name(false);
        program = program.disable_help_subcommand(true);
        program.build();
        write_man_page(&arguments.out, &name, &program)?;
        for tool in program.get_subcommands() {
            write_man_page(&arguments.out, &format!("{name}-{}", tool.get_name()), tool)?;
        }
        for (shell, path) in [
            (Shell::Bash, format!("bash-completion/completions/{name}")),
            (Shell::Zsh, format!("zsh/site-functions/_{name}")),
            (Shell::Fish, format!("fish/vendor_completions.d/{name}.fish")),
        ] {
            write(&arguments.out.join(path), |out| shell.try_generate(&program, out))?;
        }
    }
    Ok(())
}

fn write_man_page(data_directory: &Path, name: &str, command: &Command) -> Result<(), Failure> {
    let page = Man::new(command.clone().display_name(name.to_owned()).version(VERSION));
    let page = page.title(name.to_uppercase()).source(format!("ferrybench {VERSION}"));
    write(&data_directory.join(format!("man/man1/{name}.1")), |out| page.render(out))
}

fn write(path: &Path, contents: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> Result<(), Failure> {
    path.parent().map_or(Ok(()), output::create_directory)?;
    OutputFile::open_any_kind(path)?.write(contents)
}
