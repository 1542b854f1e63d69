use super::FileActivity as Activity;
use super::*;

const NEW_VERSION: Activity = Activity::Created { is_published: false };

#[derive(Default)]
struct Recorder {
    tracker: FileTracker,
    now: Time,
}

impl Recorder {
    /// Feeds `events` for one name after `pause_millis`, and returns the activity that follows.
    fn feed_events(&mut self, pause_millis: u64, events: &[FileEvent]) -> Vec<Activity> {
        let (path, root, set) = ("ck".into(), "ck".into(), "ck".into());
        let name = FileName { path, root, set, rank: None, numbers: Vec::new() };
        self.now = self.now + Duration::from_millis(pause_millis);
        events.iter().for_each(|event| self.tracker.handle_event(self.now, &name, event.clone()));
        self.tracker.report_closed(self.now + Duration::from_secs(1));
        self.tracker.reports.drain(..).map(|(_, activity)| activity).collect()
    }
}

fn build_write(file: u64, is_truncated: bool) -> [FileEvent; 2] {
    [FileEvent::Written { file: FileId(file), is_truncated }, FileEvent::Closed(FileId(file))]
}

fn build_closed(version: u32, total: u32) -> Activity {
    Activity::Closed(WriteCounts { version, total })
}

#[test]
fn only_truncation_begins_a_new_version_of_a_file() {
    let mut recorder = Recorder::default();
    recorder.feed_events(0, &build_write(0, false));
    assert_eq!(
        recorder.feed_events(9, &build_write(0, false)),
        [Activity::Modified, build_closed(2, 2)]
    );
    assert_eq!(
        recorder.feed_events(9, &build_write(0, true)),
        [NEW_VERSION, Activity::Overwritten, build_closed(1, 3)]
    );
}

#[test]
fn creation_is_a_publication_until_a_write_follows() {
    let mut recorder = Recorder::default();
    assert!(
        recorder
            .feed_events(0, &[FileEvent::Published])
            .contains(&Activity::Created { is_published: true })
    );
    assert_eq!(
        recorder.feed_events(0, &build_write(0, false)),
        [Activity::Modified, build_closed(1, 1)]
    );
}

#[test]
fn directory_is_overwritten_when_all_its_files_are() {
    let mut recorder = Recorder::default();
    recorder.feed_events(0, &[build_write(1, false), build_write(2, false)].concat());
    assert!(!recorder.feed_events(100, &build_write(1, true)).contains(&Activity::Overwritten));
    assert!(recorder.feed_events(1, &build_write(2, true)).contains(&Activity::Overwritten));
}

#[test]
fn repeated_file_in_the_middle_of_a_save_ends_no_version() {
    let mut recorder = Recorder::default();
    recorder.feed_events(0, &build_write(1, false));
    recorder.feed_events(100, &build_write(2, false));
    let activity = recorder.feed_events(1, &[build_write(1, true), build_write(2, true)].concat());
    assert!(!activity.contains(&Activity::Overwritten));
}
