//! Collects the notes that tell the user what was skipped or inferred while reading, in a bounded amount of memory.

/// The maximum number of distinct notes that are kept.
const MAX_NOTES: usize = 20;

#[derive(Default)]
pub(super) struct ReadNotes {
    /// Each distinct note, with the number of times that it was added.
    kept: Vec<(String, usize)>,
    /// The number of notes that were dropped because the list was full.
    dropped: usize,
}

impl ReadNotes {
    pub(super) fn add(&mut self, note: String) {
        match self.kept.iter().position(|(kept, _)| *kept == note) {
            Some(index) => self.kept[index].1 += 1,
            None if self.kept.len() < MAX_NOTES => self.kept.push((note, 1)),
            None => self.dropped += 1,
        }
    }

    pub(super) fn finish(self) -> Vec<String> {
        let kept = self.kept.into_iter();
        let kept = kept.map(|(note, times)| if times == 1 { note } else { format!("{note} ({times} times)") });
        kept.chain((self.dropped > 0).then(|| format!("and {} more such notes", self.dropped))).collect()
    }
}
