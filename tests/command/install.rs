//! `dapl install` and `dapl uninstall`, always under a temporary folder.

use std::{
    collections::BTreeMap,
    fs,
    io::Read,
    os::unix::fs::{PermissionsExt, symlink},
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::Value;
use tempfile::TempDir;

use crate::support::{dapl, text};

const STOCK: &str = "ofa u2.0 nonthreadsafe default libdaplofa.so.2 dapl.2.0 \"ib0 0\" \"\"";

/// A folder with something that passes for the library.
struct Site(TempDir);

impl Site {
    fn new() -> Self {
        let site = Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        site.put("built.so", b"\x7fELF 1");
        site
    }

    fn path(&self, path: &str) -> PathBuf {
        self.0.path().join(path)
    }

    fn put(&self, path: &str, bytes: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(path).parent().unwrap()).unwrap();
        fs::write(self.path(path), bytes).unwrap();
    }

    fn read(&self, path: &str) -> String {
        String::from_utf8_lossy(&fs::read(self.path(path)).unwrap()).into_owned()
    }

    fn command(&self, args: &str, prefix: &str) -> Command {
        let mut command = dapl(args);
        command.current_dir(&self.0).env("HOME", self.0.path()).env_remove("DESTDIR");
        command.arg(format!("--prefix={prefix}"));
        command
    }

    fn install(&self, options: &str, prefix: &str) -> Command {
        self.command(&format!("install --library built.so {options}"), prefix)
    }

    /// Every path in it, with the bytes of each file.
    fn contents(&self) -> BTreeMap<PathBuf, Option<Vec<u8>>> {
        let (mut found, mut folders) = (BTreeMap::new(), vec![self.path("")]);
        while let Some(folder) = folders.pop() {
            for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
                folders.extend(path.is_dir().then(|| path.clone()));
                found.insert(path.clone(), fs::read(path).ok());
            }
        }
        found
    }
}

fn mode(path: &Path) -> u32 {
    path.metadata().unwrap().permissions().mode() & 0o777
}

#[test]
fn it_can_be_repeated_and_undone_however_the_prefix_is_spelt() {
    let site = Site::new();
    let before = site.contents();
    let said = text(&mut site.install("", "my prefix"));
    let dat_conf = site.path("my prefix/etc/dat.conf");
    assert!(said.contains(&format!("export DAT_OVERRIDE='{}'", dat_conf.display())), "{said}");
    let library = site.path("my prefix/lib/libdaplevd.so");
    let line = format!("\ndapl-shm u2.0 nonthreadsafe default {library:?} dapl.2.0 \"shm\"");
    assert!(site.read("my prefix/etc/dat.conf").contains(&line));
    assert!(site.read("my prefix/include/dapl_evd.h").contains("dapl_evd_split"));
    assert!(site.read("my prefix/lib/pkgconfig/dapl-evd.pc").contains("/my\\ prefix\n"));
    assert_eq!([mode(&library), mode(&dat_conf)], [0o755, 0o644]);

    let installed = site.contents();
    for spelling in ["./my prefix/", "~/my prefix", "my prefix/lib/..", "gone/../my prefix"] {
        text(&mut site.install("", spelling));
        assert_eq!(site.contents(), installed, "{spelling}");
    }
    text(&mut site.command("uninstall", "my prefix/"));
    assert_eq!(site.contents(), before);
    assert!(text(&mut site.command("uninstall", "my prefix")).contains("nothing is installed"));
}

#[test]
fn foreign_lines_the_mode_and_a_link_are_kept() {
    for foreign in [format!("# stock\n{STOCK}"), format!("\u{feff}# stock\r\n{STOCK}\r\n")] {
        let site = Site::new();
        site.put("real.conf", &foreign);
        site.put("prefix/lib/libother.so", "");
        fs::set_permissions(site.path("real.conf"), PermissionsExt::from_mode(0o640)).unwrap();
        symlink("real.conf", site.path("dat.conf")).unwrap();
        let before = site.contents();
        text(&mut site.install("--dat-conf dat.conf", "prefix"));
        assert!(site.read("real.conf").contains("\ndapl-shm "));
        text(&mut site.command("uninstall", "prefix"));
        assert_eq!(site.contents(), before);
        assert_eq!(mode(&site.path("real.conf")), 0o640);
    }
}

#[test]
fn prefixes_share_a_file_and_an_install_moves_its_lines() {
    let site = Site::new();
    text(&mut site.install("--dat-conf shared.conf", "first"));
    let shared = site.read("shared.conf");
    let said = text(&mut site.install("--dat-conf shared.conf --json", "second"));
    let report: Value = serde_json::from_str(&said).unwrap();
    assert!(report["left"].as_array().unwrap().contains(&"dapl-shm".into()), "{report}");
    text(&mut site.command("uninstall", "second"));
    assert_eq!(site.read("shared.conf"), shared);
    text(&mut site.install("", "first"));
    assert_eq!((site.read("first/etc/dat.conf"), site.read("shared.conf")), (shared, "".into()));
}

#[test]
fn a_copy_of_a_prefix_leaves_the_original_alone() {
    for options in ["", "--dat-conf shared.conf"] {
        for is_installed_again in [false, true] {
            let site = Site::new();
            text(&mut site.install(options, "first"));
            let before = site.contents();
            text(Command::new("cp").args(["-a", "first", "copy"]).current_dir(&site.0));
            if is_installed_again {
                text(&mut site.install("", "copy"));
                let lines = site.read("copy/etc/dat.conf");
                assert!(lines.contains("/copy/lib/") && !lines.contains("/first/lib/"), "{lines}");
            }
            text(&mut site.command("uninstall", "copy"));
            assert_eq!(site.contents(), before, "{options} {is_installed_again}");
        }
    }
}

#[test]
fn a_copied_link_does_not_lead_to_the_originals_lines() {
    let site = Site::new();
    site.put("shared.conf", "");
    fs::create_dir_all(site.path("first/etc")).unwrap();
    symlink(site.path("shared.conf"), site.path("first/etc/dat.conf")).unwrap();
    text(&mut site.install("", "first"));
    let lines = site.read("shared.conf");
    text(Command::new("cp").args(["-a", "first", "copy"]).current_dir(&site.0));
    text(&mut site.command("uninstall", "copy"));
    assert!(lines.contains("/first/lib/") && site.read("shared.conf") == lines, "{lines}");
}

#[test]
fn an_install_in_a_moved_prefix_replaces_the_old_lines() {
    for dat_conf in ["new/etc/dat.conf", "shared.conf"] {
        let site = Site::new();
        let before = site.contents();
        text(&mut site.install(&format!("--dat-conf {}", dat_conf.replace("new", "old")), "old"));
        fs::rename(site.path("old"), site.path("new")).unwrap();
        text(&mut site.install(&format!("--dat-conf {dat_conf}"), "new"));
        let lines = site.read(dat_conf);
        assert!(lines.contains("/new/lib/") && !lines.contains("/old/lib/"), "{lines}");
        assert!(text(&mut site.command("uninstall", "new")).contains("removed its lines"));
        assert_eq!(site.contents(), before, "{dat_conf}");
    }
}

#[test]
fn an_uninstall_needs_no_dat_conf() {
    let site = Site::new();
    symlink("real.conf", site.path("dat.conf")).unwrap();
    let before = site.contents();
    site.put("real.conf", "");
    text(&mut site.install("--dat-conf dat.conf", "prefix"));
    fs::remove_file(site.path("real.conf")).unwrap();
    assert!(!text(&mut site.command("uninstall", "prefix")).contains("its lines"));
    assert_eq!(site.contents(), before);
}

#[test]
fn a_staged_install_names_the_final_paths() {
    let site = Site::new();
    let before = site.contents();
    assert!(!text(&mut site.install("--destdir stage", "/usr")).contains("DAT_OVERRIDE"));
    assert!(site.read("stage/etc/dat.conf").contains(" \"/usr/lib/libdaplevd.so\" "));
    assert!(site.read("stage/usr/lib/pkgconfig/dapl-evd.pc").starts_with("prefix=/usr\n"));
    text(&mut site.command("uninstall --destdir stage", "/usr"));
    assert_eq!(site.contents(), before);

    let prefix = site.path("final").display().to_string();
    text(site.install("", &prefix).env("DESTDIR", "stage"));
    assert!(site.path(&format!("stage{prefix}/lib")).exists() && !site.path("final").exists());
}

#[test]
fn a_library_that_is_in_use_is_not_written_to() {
    let site = Site::new();
    text(&mut site.install("", "prefix"));
    let mut in_use = fs::File::open(site.path("prefix/lib/libdaplevd.so")).unwrap();
    site.put("built.so", b"\x7fELF 2");
    text(&mut site.install("", "prefix"));
    let mut old = String::new();
    in_use.read_to_string(&mut old).unwrap();
    assert_eq!([old, site.read("prefix/lib/libdaplevd.so")], ["\x7fELF 1", "\x7fELF 2"]);
}

#[test]
fn a_refusal_names_its_cause_and_writes_nothing() {
    let site = Site::new();
    site.put("wide.conf", STOCK.replace("", "\0"));
    site.put("stage/keep", "");
    symlink("../wide.conf", site.path("stage/out.conf")).unwrap();
    symlink("absent", site.path("dangling.conf")).unwrap();
    let before = site.contents();
    for (mut command, cause) in [
        (site.install("", "a\"b"), "dat.conf cannot hold"),
        (site.install("", "a$b"), "pkg-config cannot hold"),
        (site.install("--dat-conf wide.conf", "prefix"), "UTF-16"),
        (site.install("--dat-conf stage", "prefix"), "not a plain file"),
        (site.install("--dat-conf dangling.conf", "prefix"), "cannot follow"),
        (site.install("--destdir stage --dat-conf /out.conf", "prefix"), "leads out of"),
        (site.command("install --library absent.so", "prefix"), "cannot read \"absent.so\""),
        (site.command("install --library wide.conf", "prefix"), "not a shared library"),
    ] {
        let ran = command.output().unwrap();
        let said = String::from_utf8_lossy(&ran.stderr);
        assert!(ran.status.code() == Some(1) && said.contains(cause), "{cause}: {said}");
        assert_eq!(site.contents(), before, "{cause}");
    }
}
