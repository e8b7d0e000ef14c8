//! Collects the notes that tell the user what was skipped or inferred while reading, in a bounded amount of memory.

/// The maximum number of distinct notes that are kept.
const SHOWN: usize = 20;

#[derive(Default)]
pub(super) struct Notes {
    /// Each distinct note, with the number of times that it was added.
    kept: Vec<(String, usize)>,
    /// The number of notes that were dropped because the list was full.
    others: usize,
}

impl Notes {
    pub(super) fn add(&mut self, note: String) {
        match self.kept.iter().position(|(kept, _)| *kept == note) {
            Some(index) => self.kept[index].1 += 1,
            None if self.kept.len() < SHOWN => self.kept.push((note, 1)),
            None => self.others += 1,
        }
    }

    pub(super) fn finish(self) -> Vec<String> {
        let kept = self.kept.into_iter();
        let kept = kept.map(|(note, times)| if times == 1 { note } else { format!("{note} ({times} times)") });
        kept.chain((self.others > 0).then(|| format!("and {} more such notes", self.others))).collect()
    }
}
