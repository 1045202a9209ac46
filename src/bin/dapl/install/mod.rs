//! `dapl install` and `dapl uninstall`.

mod files;
mod lines;
mod record;

use std::{
    env,
    path::{self, Component, Path, PathBuf},
};

use anyhow::{Context, Result, ensure};
use serde_json::json;

use self::{files::Root, record::Record};
use crate::{
    dat_conf::{self, Entry, LIBRARY},
    output::Output,
};

/// A link to the header, so that the packaged crate has it too.
const HEADER: &str = include_str!("dapl_evd.h");
/// The only file that libdat2 reads, unless `DAT_OVERRIDE` names another.
const SYSTEM_DAT_CONF: &str = "/etc/dat.conf";
const SYSTEM_PREFIXES: [&str; 2] = ["/usr", "/usr/local"];

const EXAMPLES: &str = "\
Examples:
  sudo dapl install                          for every user, with lines in /etc/dat.conf
  dapl install --prefix ~/.local             for one user
  DESTDIR=stage dapl install --prefix /usr   for a package";

/// Install the uDAPL library, its header, a pkg-config file and lines of dat.conf
#[derive(clap::Args)]
#[command(after_help = EXAMPLES)]
pub(crate) struct Install {
    #[command(flatten)]
    place: Place,
    /// The file that gets the lines [default: /etc/dat.conf for the prefixes /usr and /usr/local,
    /// and else PREFIX/etc/dat.conf]
    #[arg(long, value_name = "FILE")]
    dat_conf: Option<PathBuf>,
    /// The library to copy [default: the libdaplevd.so beside this command]
    #[arg(long, value_name = "PATH")]
    library: Option<PathBuf>,
}

/// Remove what `dapl install` added
#[derive(clap::Args)]
#[command(after_help = "Examples:\n  sudo dapl uninstall\n  dapl uninstall --prefix ~/.local")]
pub(crate) struct Uninstall {
    #[command(flatten)]
    place: Place,
}

#[derive(clap::Args)]
struct Place {
    /// The folder that has lib and include in it
    #[arg(long, value_name = "DIR", default_value = "/usr/local")]
    prefix: PathBuf,
    /// A folder that stands for /, to stage a package in [default: $DESTDIR]
    #[arg(long, value_name = "DIR")]
    destdir: Option<PathBuf>,
}

/// Where programs find the installed files.
struct Layout {
    prefix: PathBuf,
    library: PathBuf,
    header: PathBuf,
    pkg_config: PathBuf,
    record: PathBuf,
}

impl Place {
    fn resolve(&self) -> Result<(Root, Layout)> {
        let from_environment = || env::var_os("DESTDIR").filter(|it| !it.is_empty());
        let destdir = self.destdir.clone().or_else(|| from_environment().map(PathBuf::from));
        let root = Root::new(absolute(destdir.as_deref().unwrap_or(Path::new("/")))?);
        let prefix = absolute(&self.prefix)?;
        let layout = Layout {
            library: prefix.join("lib").join(LIBRARY),
            header: prefix.join("include/dapl_evd.h"),
            pkg_config: prefix.join("lib/pkgconfig/dapl-evd.pc"),
            record: prefix.join("share/dapl/installed.json"),
            prefix,
        };
        Ok((root, layout))
    }
}

impl Layout {
    fn default_dat_conf(&self) -> PathBuf {
        let is_system = SYSTEM_PREFIXES.iter().any(|system| self.prefix == Path::new(system));
        if is_system { SYSTEM_DAT_CONF.into() } else { self.prefix.join("etc/dat.conf") }
    }

    fn read_record(&self, root: &Root) -> Result<Option<Record>> {
        let library = text(&self.library)?;
        Ok(Record::read(root, &self.record)?.map(|it| it.under(root, &self.prefix, library)))
    }
}

pub(crate) fn install(args: &Install, out: Output) -> Result<()> {
    // Whatever can be refused is refused before anything is written.
    let (root, layout) = args.place.resolve()?;
    let library = read_library(args.library.as_deref())?;
    let dat_conf = args.dat_conf.as_deref().map_or(Ok(layout.default_dat_conf()), absolute)?;
    let library_path = text(&layout.library)?;
    let entries = dat_conf::entries(library_path)?;
    let pkg_config = pkg_config_file(&layout.prefix, &dat_conf)?;
    let earlier = layout.read_record(&root)?;
    root.read_dat_conf(&dat_conf)?;

    let moved = earlier.as_ref().filter(|it| it.dat_conf != dat_conf || it.library != library_path);
    if let Some(moved) = moved {
        remove_lines(&root, moved)?;
    }
    // The record goes first, so that an install which fails half way can be undone.
    let paths = [&layout.record, &layout.library, &layout.header, &layout.pkg_config, &dat_conf];
    let mut created = earlier.map(|earlier| earlier.created).unwrap_or_default();
    created.extend(paths.iter().flat_map(|path| root.missing_parts(path)));
    let record = Record { library: library_path.into(), dat_conf, created };
    root.write(&layout.record, &record.to_bytes()?, 0o644)?;
    root.write(&layout.library, &library, 0o755)?;
    root.write(&layout.header, HEADER.as_bytes(), 0o644)?;
    root.write(&layout.pkg_config, pkg_config.as_bytes(), 0o644)?;
    let (mut added, mut taken) = (Vec::new(), Vec::new());
    root.edit_dat_conf(&record.dat_conf, |old| {
        let names = lines::foreign_names(old, library_path);
        (taken, added) = entries.iter().partition(|entry| names.contains(&entry.name));
        lines::replace(old, library_path, added.iter().map(|entry| &*entry.line))
    })?;

    let files = [&layout.library, &layout.header, &layout.pkg_config].map(|it| root.staged(it));
    let names = |entries: &[&Entry]| Vec::from_iter(entries.iter().map(|it| it.name.clone()));
    let staged_dat_conf = root.staged(&record.dat_conf);
    for file in &files {
        out.line(format_args!("installed {}", file.display()))?;
    }
    for name in names(&added) {
        out.line(format_args!("added {name} to {}", staged_dat_conf.display()))?;
    }
    for name in names(&taken) {
        out.line(format_args!("left {name} to the line that already has that name"))?;
    }
    if record.dat_conf != Path::new(SYSTEM_DAT_CONF) {
        out.line(format_args!("libdat2 reads only {SYSTEM_DAT_CONF}, unless you set:"))?;
        let quoted = text(&record.dat_conf)?.replace('\'', r"'\''");
        out.line(format_args!("  export DAT_OVERRIDE='{quoted}'"))?;
    }
    out.json(&json!({
        "files": files.map(|file| file.display().to_string()),
        "dat_conf": staged_dat_conf.display().to_string(),
        "added": names(&added),
        "left": names(&taken),
    }))
}

pub(crate) fn uninstall(args: &Uninstall, out: Output) -> Result<()> {
    let (root, layout) = args.place.resolve()?;
    let Some(record) = layout.read_record(&root)? else {
        let prefix = root.staged(&layout.prefix);
        out.line(format_args!("nothing is installed under {}", prefix.display()))?;
        return out.json(&json!({ "files": [], "dat_conf": null }));
    };
    // The lines go before their library, and the record last, so that a failed run can be repeated.
    let had_lines = remove_lines(&root, &record)?;
    let files = [&layout.pkg_config, &layout.header, &layout.library];
    for path in files.into_iter().chain([&layout.record]) {
        root.remove(path)?;
    }
    // Each path sorts behind its parents.
    for path in record.created.iter().rev() {
        root.remove_if_empty(path);
    }

    let files = files.map(|file| root.staged(file).display().to_string());
    let dat_conf = root.staged(&record.dat_conf).display().to_string();
    if had_lines {
        out.line(format_args!("removed its lines from {dat_conf}"))?;
    }
    for file in &files {
        out.line(format_args!("removed {file}"))?;
    }
    out.json(&json!({ "files": files, "dat_conf": dat_conf }))
}

/// Returns whether there were any. A link whose target has gone has none.
fn remove_lines(root: &Root, record: &Record) -> Result<bool> {
    if !root.exists(&record.dat_conf)? {
        return Ok(false);
    }
    root.edit_dat_conf(&record.dat_conf, |old| lines::replace(old, &record.library, []))
}

fn read_library(given: Option<&Path>) -> Result<Vec<u8>> {
    let path = match given {
        Some(path) => path.into(),
        None => dat_conf::library_beside_command().context(
            "there is no libdaplevd.so beside this command: build it with \
             `cargo build --release -p dapl-udapl`, or name it with --library",
        )?,
    };
    let bytes = std::fs::read(&path).with_context(|| format!("cannot read {path:?}"))?;
    ensure!(bytes.starts_with(b"\x7fELF"), "{path:?} is not a shared library");
    Ok(bytes)
}

/// Programs link with libdat2, which loads our library by itself.
fn pkg_config_file(prefix: &Path, dat_conf: &Path) -> Result<String> {
    let (prefix, dat_conf) = (pkg_config_word(prefix)?, pkg_config_word(dat_conf)?);
    Ok(format!(
        "prefix={prefix}\n\
         includedir=${{prefix}}/include\n\
         libdir=${{prefix}}/lib\n\
         dat_conf={dat_conf}\n\
         \n\
         Name: dapl-evd\n\
         Description: Split, merge, upcalls and counters for uDAPL programs\n\
         Version: {}\n\
         Cflags: -I${{includedir}}\n\
         Libs: -ldat2\n",
        env!("CARGO_PKG_VERSION")
    ))
}

/// `path` as one word of a pkg-config file.
fn pkg_config_word(path: &Path) -> Result<String> {
    let mut word = String::new();
    for c in text(path)?.chars() {
        ensure!(c != '$' && !c.is_control(), "pkg-config cannot hold {path:?}: it has a {c:?}");
        if " '\"\\#".contains(c) {
            word.push('\\');
        }
        word.push(c);
    }
    Ok(word)
}

/// A shell leaves the `~` of `--prefix=~/x` as it is, so that is expanded here. `..` is resolved, since
/// the path is stored, and the folder that it climbs out of may be removed.
fn absolute(path: &Path) -> Result<PathBuf> {
    let failed = || format!("cannot resolve {path:?}");
    let expanded = match path.strip_prefix("~") {
        Ok(rest) => env::home_dir().context("there is no home folder for ~")?.join(rest),
        Err(_) => path.into(),
    };
    let mut resolved = PathBuf::new();
    for component in path::absolute(expanded).with_context(failed)?.components() {
        if component != Component::ParentDir {
            resolved.push(component);
            continue;
        }
        if resolved.is_symlink() {
            resolved = resolved.canonicalize().with_context(failed)?;
        }
        resolved.pop();
    }
    Ok(resolved)
}

fn text(path: &Path) -> Result<&str> {
    path.to_str().with_context(|| format!("{path:?} is not UTF-8"))
}
