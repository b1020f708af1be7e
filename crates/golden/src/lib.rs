//! Compares a test's output with a checked-in file. `STRIDESCOPE_UPDATE_GOLDEN=1` writes the file instead.

use std::path::Path;

const UPDATE_VARIABLE: &str = "STRIDESCOPE_UPDATE_GOLDEN";

pub fn is_updating() -> bool {
    std::env::var_os(UPDATE_VARIABLE).is_some_and(|value| value == "1")
}

/// A relative `path` starts at the directory of the package under test.
#[track_caller]
pub fn assert_golden(path: impl AsRef<Path>, actual: &str) {
    let path = path.as_ref();
    if is_updating() {
        let result = path.parent().map_or(Ok(()), std::fs::create_dir_all).and_then(|()| std::fs::write(path, actual));
        return result.unwrap_or_else(|error| panic!("cannot write {}: {error}", path.display()));
    }
    let problem = match std::fs::read_to_string(path) {
        Ok(expected) => describe_difference(&expected, actual),
        Err(error) => Some(format!("cannot be read: {error}")),
    };
    if let Some(problem) = problem {
        panic!("{} {problem}\nIf the output is correct, run the test again with {UPDATE_VARIABLE}=1.", path.display());
    }
}

fn describe_difference(expected: &str, actual: &str) -> Option<String> {
    let mut expected_lines = expected.split_inclusive('\n');
    let mut actual_lines = actual.split_inclusive('\n');
    let mut line_number = 1;
    loop {
        match (expected_lines.next(), actual_lines.next()) {
            (None, None) => return None,
            (expected, actual) if expected == actual => line_number += 1,
            (expected, actual) => {
                let [expected, actual] = [expected, actual].map(Option::unwrap_or_default);
                return Some(format!("differs at line {line_number}:\nexpected: {expected:?}\n  actual: {actual:?}"));
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::describe_difference;

    #[test]
    fn any_difference_is_reported_with_its_line() {
        assert_eq!(describe_difference("a\nb\n", "a\nb\n"), None);
        for actual in ["a\nc\n", "a\nb", "a\n"] {
            assert!(describe_difference("a\nb\n", actual).unwrap().starts_with("differs at line 2:"), "{actual:?}");
        }
    }
}
