package ampparity.testkit;

import java.io.IOException;
import java.io.UncheckedIOException;
import java.nio.charset.CharacterCodingException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Set;
import java.util.function.IntPredicate;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** This is a known-failures file of version 1, 2 or 3, as {@code amp-parity check} writes it. */
final class KnownFailures {
  record Place(int call, String path) {}

  record Entry(String reason, Map<Place, String> pins, String where) {}

  private static final int MOST_CALLS = 20_000;
  private static final Pattern ENTRY =
      Pattern.compile("(?:\\S{0,200}?test_case\\[)?([\\w-]+)]?[\\s:#=,;]+(.+)");
  private static final Pattern PIN =
      Pattern.compile("calls? +(\\d{1,9})(?:-(\\d{1,9}))?: *([^=#]+)=([^=#]+)(#.*)?");
  private static final Pattern SEED = Pattern.compile("seed +-?\\d+:.*");

  final Path file;
  private final Map<String, Entry> entries = new LinkedHashMap<>();
  private String lastName = "";

  private KnownFailures(Path file) {
    this.file = file;
  }

  static KnownFailures none() {
    return new KnownFailures(Path.of("known-failures.txt"));
  }

  static KnownFailures read(Path file) {
    List<String> lines;
    try {
      lines = Files.readAllLines(file);
    } catch (CharacterCodingException e) {
      throw new IllegalArgumentException(file + " is not UTF-8. Save it in that encoding.", e);
    } catch (IOException e) {
      throw new UncheckedIOException(
          "Cannot read " + file.toAbsolutePath() + ". Check the path.", e);
    }
    KnownFailures known = new KnownFailures(file);
    for (int i = 0; i < lines.size(); i++) {
      known.add(lines.get(i).replace("\ufeff", "").strip(), file + ", line " + (i + 1));
    }
    return known;
  }

  /** Writes an entry, with one line for each run of calls that have the same value. */
  static String lines(String name, String reason, Map<Place, String> pins) {
    StringBuilder text = new StringBuilder(name + ": " + reason + "\n");
    pins.forEach(
        (place, value) -> {
          IntPredicate hasIt = call -> value.equals(pins.get(new Place(call, place.path())));
          if (!hasIt.test(place.call() - 1)) {
            int last = place.call();
            while (hasIt.test(last + 1)) {
              last++;
            }
            String calls =
                last == place.call() ? "call " + last : "calls " + place.call() + "-" + last;
            text.append("    %s: %s = %s\n".formatted(calls, place.path(), value));
          }
        });
    return text.toString();
  }

  /** Tells whether an entry is about the random search, which the testkit does not have. */
  static boolean isOfTheSearch(String name) {
    return name.startsWith("found-") || name.startsWith("search-");
  }

  Entry entry(String name) {
    return entries.get(name);
  }

  Set<String> names() {
    return entries.keySet();
  }

  /** Refuses an entry that no test would look at, and a pin that no call would. */
  void requireCasesAmong(Vectors vectors) {
    List<String> names = vectors.names();
    entries.forEach(
        (name, entry) ->
            require(
                names.contains(name) || isOfTheSearch(name),
                entry.where(),
                "there is no case " + name + ". Check its spelling"));
    for (Vectors.Case recorded : vectors.cases()) {
      Entry entry = entries.get(recorded.name());
      if (entry != null) {
        require(
            entry.pins().keySet().stream().allMatch(at -> at.call() <= recorded.steps().size()),
            entry.where(),
            recorded.name() + " has fewer calls than are pinned");
      }
    }
  }

  private void add(String line, String where) {
    String lower = line.toLowerCase(Locale.ROOT);
    boolean isProgramOrSeed = line.startsWith("{") || SEED.matcher(lower).matches();
    if (line.isEmpty() || line.startsWith("#") || (isOfTheSearch(lastName) && isProgramOrSeed)) {
      return;
    }
    if (!entries.isEmpty() && lower.matches("calls? +\\d.*")) {
      addPins(lower, where);
      return;
    }
    Matcher entry = ENTRY.matcher(line);
    require(entry.matches(), where, "cannot read it. Write `case-name: reason`, in UTF-8");
    String name = entry.group(1).toLowerCase(Locale.ROOT);
    String rest = entry.group(2);
    if (name.equals("version")) {
      require(rest.matches("[123]"), where, "only versions 1 to 3 are known. Upgrade the testkit");
    } else if (!name.equals("edition")) { // a line of version 2 that no longer means anything
      lastName = name;
      Entry before = entries.put(name, new Entry(rest, new HashMap<>(), where));
      require(
          before == null || before.pins().isEmpty(),
          where,
          name + " is listed twice. Take one of them out");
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
        entries.get(lastName).pins().put(new Place(call, path.strip()), value);
      }
    }
  }

  private static void require(boolean holds, String where, String otherwise) {
    if (!holds) {
      throw new IllegalArgumentException(where + ": " + otherwise + ".");
    }
  }
}
