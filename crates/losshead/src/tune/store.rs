//! The winners, in memory and on disk. Any fault here costs a race and nothing more.
//!
//! The file is a JSON object: for each machine, an object that gives each problem's winner.

use crate::cuda::{kernel_cache_dir, lock, write_whole};
use std::collections::BTreeMap;
use std::fs::File;
use std::io::{BufReader, Read};
use std::path::{Path, PathBuf};
use std::sync::{LazyLock, Mutex};

/// A machine and a problem.
pub type Key = [String; 2];
type Winners = BTreeMap<String, BTreeMap<String, String>>;

/// Enough for some hundred thousand winners. A longer file counts as damaged.
const MOST_BYTES: u64 = 64 << 20;

/// Where winners are kept. The number in its name is that of its format, so releases never overwrite another.
pub fn file() -> Option<PathBuf> {
    Some(kernel_cache_dir()?.join("tuning-1.json"))
}

struct Store {
    path: Option<PathBuf>,
    winners: Winners,
}

static STORE: LazyLock<Mutex<Store>> = LazyLock::new(|| Mutex::new(Store::open(file())));

pub fn find(key: &Key) -> Option<String> {
    lock(&STORE).find(key)
}

/// Also looks at what other processes have found since.
pub fn find_afresh(key: &Key) -> Option<String> {
    let mut store = lock(&STORE);
    store.find(key).or_else(|| {
        store.refresh();
        store.find(key)
    })
}

/// Returns whether it reached the file.
pub fn insert(key: Key, winner: &str) -> bool {
    lock(&STORE).insert(key, winner)
}

fn read(path: &Path) -> Option<Winners> {
    serde_json::from_reader(BufReader::new(File::open(path).ok()?.take(MOST_BYTES))).ok()
}

impl Store {
    fn open(path: Option<PathBuf>) -> Self {
        let mut store = Self { path, winners: Winners::new() };
        store.refresh();
        store
    }

    fn refresh(&mut self) {
        for (machine, winners) in self.path.as_deref().and_then(read).unwrap_or_default() {
            self.winners.entry(machine).or_default().extend(winners);
        }
    }

    fn find(&self, [machine, problem]: &Key) -> Option<String> {
        self.winners.get(machine)?.get(problem).cloned()
    }

    fn insert(&mut self, [machine, problem]: Key, winner: &str) -> bool {
        self.refresh();
        self.winners.entry(machine).or_default().insert(problem, winner.into());
        let text = serde_json::to_vec_pretty(&self.winners).expect("maps of strings are JSON");
        self.path.as_ref().is_some_and(|path| write_whole(path, &text).is_ok())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn key(machine: &str, problem: impl ToString) -> Key {
        [machine.into(), problem.to_string()]
    }

    #[test]
    fn winners_of_other_processes_and_machines_are_kept() {
        let folder = tempfile::tempdir().unwrap();
        let open = || Store::open(Some(folder.path().join("new/tuning")));
        let (mut first, mut second) = (open(), open());
        assert!(first.insert(key("h100", "a \"b\"\n"), "x") && second.insert(key("a100", "a \"b\"\n"), "y"));
        let found = ["h100", "a100", "t4"].map(|machine| open().find(&key(machine, "a \"b\"\n")));
        assert_eq!(found, [Some("x".into()), Some("y".into()), None]);
    }

    #[test]
    fn a_cut_or_foreign_file_is_empty_and_then_repaired() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let (whole, open) = (br#"{"gpu": {"problem": "winner"}}"#, || Store::open(Some(file.path().into())));
        std::fs::write(file.path(), whole).unwrap();
        assert_eq!(open().find(&key("gpu", "problem")).unwrap(), "winner");
        for bytes in (0..whole.len()).map(|end| &whole[..end]).chain([&b"[1, 2]"[..], b"{\"gpu\": 1}", b"\xff\0"]) {
            std::fs::write(file.path(), bytes).unwrap();
            assert_eq!(open().find(&key("gpu", "problem")), None);
            assert!(open().insert(key("gpu", "problem"), "again"));
            assert_eq!(open().find(&key("gpu", "problem")).unwrap(), "again");
        }
    }

    #[test]
    fn a_file_that_cannot_be_written_leaves_the_winner_in_memory() {
        let file = tempfile::NamedTempFile::new().unwrap();
        let mut store = Store::open(Some(file.path().join("tuning")));
        assert!(!store.insert(key("gpu", "problem"), "winner"));
        assert_eq!(store.find(&key("gpu", "problem")).unwrap(), "winner");
    }

    #[test]
    fn racing_writers_never_show_a_partial_file() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().join("tuning");
        Store::open(Some(path.clone())).insert(key("gpu", "first"), "kept");
        std::thread::scope(|scope| {
            for machine in ["a", "b", "c", "d"] {
                let (mut store, path) = (Store::open(Some(path.clone())), &path);
                scope.spawn(move || {
                    for problem in 0..50 {
                        store.insert(key(machine, problem), "winner");
                        assert_eq!(read(path).unwrap()["gpu"]["first"], "kept");
                    }
                });
            }
        });
    }
}
