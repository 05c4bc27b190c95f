package ampparity.testkit;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Set;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** A known-failures file, as docs/known-failures.md describes it. */
final class KnownFailures {
  record Place(int call, String path) {}

  record Entry(String reason, Map<Place, String> pins, String where) {}

  private static final int MOST_CALLS = 20_000;
  private static final Pattern ENTRY =
      Pattern.compile("(?:\\S{0,200}?test_case\\[)?([\\w-]+)]?[\\s:#=,;]+(.+)");
  private static final Pattern PIN =
      Pattern.compile("calls? +(\\d{1,9})(?:-(\\d{1,9}))?: *([^=#]+)=([^=#]+)(#.*)?");

  private final Map<String, Entry> entries = new LinkedHashMap<>();
  private Entry last;
  private int edition = 1;

  static KnownFailures none() {
    return new KnownFailures();
  }

  static KnownFailures read(Path file) {
    KnownFailures known = new KnownFailures();
    List<String> lines;
    try {
      lines = new String(Files.readAllBytes(file), StandardCharsets.UTF_8).lines().toList();
    } catch (IOException e) {
      throw new UncheckedIOException(
          "Cannot read " + file.toAbsolutePath() + ". Check the path.", e);
    }
    for (int i = 0; i < lines.size(); i++) {
      String line = lines.get(i).replace("\ufeff", "").strip();
      // A line of JSON is a call of a found- entry, which has no recorded answers to be held to.
      if (!line.isEmpty() && !line.startsWith("#") && !line.startsWith("{")) {
        known.add(line, file + ", line " + (i + 1));
      }
    }
    return known;
  }

  Entry entry(String name) {
    return entries.get(name);
  }

  Set<String> names() {
    return entries.keySet();
  }

  int edition() {
    return edition;
  }

  void requireNamesAmong(List<String> names) {
    entries.forEach(
        (name, entry) ->
            require(
                names.contains(name) || name.startsWith("found-"),
                entry.where(),
                "there is no case " + name + ". Check its spelling"));
  }

  private void add(String line, String where) {
    String lower = line.toLowerCase(Locale.ROOT);
    if (last != null && lower.matches("calls? +\\d.*")) {
      addPins(lower, where);
      return;
    }
    Matcher entry = ENTRY.matcher(line);
    require(entry.matches(), where, "cannot read it. Write `case-name: reason`, in UTF-8");
    String name = entry.group(1).toLowerCase(Locale.ROOT);
    String rest = entry.group(2);
    switch (name) {
      case "version" ->
          require(
              rest.matches("[12]"), where, "only versions 1 and 2 are known. Upgrade the testkit");
      case "edition" -> {
        require(rest.matches("\\d{1,9}"), where, "the edition is a number, such as 2");
        edition = Integer.parseInt(rest);
      }
      default -> {
        last = new Entry(rest, new HashMap<>(), where);
        Entry before = entries.put(name, last);
        require(
            before == null || before.pins().isEmpty(),
            where,
            name + " is listed twice. Take one of them out");
      }
    }
  }

  private void addPins(String line, String where) {
    Matcher pin = PIN.matcher(line);
    String fix = "cannot read it. Write `call 4: scale = 1.0`";
    require(pin.matches(), where, fix);
    int first = Integer.parseInt(pin.group(1));
    int end = pin.group(2) == null ? first : Integer.parseInt(pin.group(2));
    require(0 < first && first <= end && end <= MOST_CALLS, where, fix);
    String value = Values.ofPinned(pin.group(4).strip());
    for (String path : pin.group(3).split(",", 0)) {
      for (int call = first; call <= end; call++) {
        last.pins().put(new Place(call, path.strip()), value);
      }
    }
  }

  private static void require(boolean holds, String where, String otherwise) {
    if (!holds) {
      throw new IllegalArgumentException(where + ": " + otherwise + ".");
    }
  }
}
