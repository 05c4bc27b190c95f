package ampparity.testkit;

import static java.util.Comparator.comparing;

import ampparity.testkit.KnownFailures.Place;
import ampparity.testkit.Vectors.LoopCall;
import com.google.gson.JsonArray;
import com.google.gson.JsonObject;
import java.math.BigDecimal;
import java.math.MathContext;
import java.util.ArrayList;
import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;

/**
 * Runs a loop until the port's memory stands still, or has plainly not. It must decide as {@code
 * amp-parity check} does, since a leak that is pinned by either is read by both.
 */
final class Leaks {
  record Result(List<Leak> leaks, boolean leavesPointersToTheScope, boolean rejects) {
    /** All leaks are pinned, or one would excuse another. */
    Map<Place, String> pins() {
      List<String> each = leaks.stream().map(Leak::asPinned).distinct().sorted().toList();
      return Map.of(new Place(1, "leak"), String.join(" | ", each));
    }
  }

  record Rate(String call, double amount) {}

  record Leak(String unit, List<Rate> byCall) {
    List<String> rates(String word) {
      return byCall.stream().map(r -> rounded(r.amount()) + " " + word + " " + r.call()).toList();
    }

    /** Bytes vary from run to run, so their amounts are not pinned. */
    String asPinned() {
      List<String> parts = new ArrayList<>(List.of(unit));
      parts.addAll(unit.equals(BYTES) ? List.of() : rates("in"));
      return String.join("; ", parts);
    }
  }

  private static final String BYTES = "bytes";
  private static final String LEFT_TO_SCOPE = "left to the scope";
  private static final double FEWEST_BYTES = 128;
  private static final JsonObject COUNT = Subject.op("count_memory");

  private final Subject subject;
  private final List<LoopCall> setUp;
  private final List<LoopCall> loop;
  private boolean rejects;

  static Result measure(Subject subject, Vectors.Memory memory) {
    List<Leak> leaks = new ArrayList<>();
    boolean leavesPointers = false;
    boolean rejects = false;
    for (Vectors.Loop loop : memory.loops()) {
      Result result = new Leaks(subject, loop).measure(memory.rounds(), memory.windows());
      leaks.addAll(result.leaks());
      leavesPointers |= result.leavesPointersToTheScope();
      rejects |= result.rejects();
    }
    return new Result(leaks, leavesPointers, rejects);
  }

  private Leaks(Subject subject, Vectors.Loop given) {
    this.subject = subject;
    // All but the first call of the set-up make the fused optimizer b, with its parameter q.
    boolean isFused = subject.offers.contains("fused");
    setUp = offered(isFused ? given.setUp() : given.setUp().subList(0, 1));
    loop = offered(isFused ? given.calls() : withoutTheFusedOptimizer(given.calls()));
  }

  private static List<LoopCall> withoutTheFusedOptimizer(List<LoopCall> calls) {
    List<LoopCall> kept = new ArrayList<>();
    for (LoopCall call : calls) {
      JsonObject request = call.request().deepCopy();
      if (request.has("gradients")) {
        request.getAsJsonObject("gradients").remove("q");
      }
      if (!call.name().contains("fused")) {
        kept.add(new LoopCall(request, call.needs(), call.name()));
      }
    }
    return kept;
  }

  private List<LoopCall> offered(List<LoopCall> calls) {
    return calls.stream().filter(call -> subject.offers.containsAll(call.needs())).toList();
  }

  private Result measure(List<Integer> rounds, int windows) {
    Map<String, List<Double>> rates = Map.of();
    boolean leavesPointers = false;
    for (int times : rounds) {
      rates = changesIn(Collections.nCopies(windows, List.of(repeated(times))));
      // The first half is for caches to fill.
      rates.replaceAll(
          (unit, changes) ->
              changes.stream().skip(windows / 2).map(c -> c / times).sorted().toList());
      leavesPointers = Collections.max(rates.remove(LEFT_TO_SCOPE)) > 0;
      if (rates.entrySet().stream().noneMatch(each -> mayGrow(each.getKey(), each.getValue()))) {
        break;
      }
    }
    List<Leak> leaks = new ArrayList<>();
    // Bytes come last. They grow with anything else that does, and are too noisy to say more.
    for (String unit : rates.keySet()) {
      if (growsSteadily(unit, rates.get(unit)) && (leaks.isEmpty() || !unit.equals(BYTES))) {
        List<Rate> byCall = byCall(unit);
        Rate overall = new Rate("three iterations", median(rates.get(unit)));
        leaks.add(new Leak(unit, byCall.isEmpty() ? List.of(overall) : byCall));
      }
    }
    return new Result(leaks, leavesPointers, rejects);
  }

  private static boolean mayGrow(String unit, List<Double> sorted) {
    return unit.equals(BYTES) ? sorted.get(sorted.size() - 3) > FEWEST_BYTES : mean(sorted) > 0;
  }

  private static boolean growsSteadily(String unit, List<Double> sorted) {
    double usual = median(sorted);
    double spread = median(sorted.stream().map(rate -> Math.abs(rate - usual)).toList());
    return unit.equals(BYTES) ? usual > FEWEST_BYTES && spread < usual / 4 : sorted.get(0) > 0;
  }

  private JsonObject repeated(int times) {
    JsonArray calls = new JsonArray();
    loop.forEach(call -> calls.add(call.request()));
    JsonObject repeat = Subject.op("repeat");
    repeat.addProperty("times", times);
    repeat.add("calls", calls);
    return repeat;
  }

  /** A call with no name is counted with the next, since one frees what the other makes. */
  private List<Rate> byCall(String unit) {
    List<List<JsonObject>> groups = new ArrayList<>();
    List<String> names = new ArrayList<>();
    List<JsonObject> group = new ArrayList<>();
    for (LoopCall call : Collections.nCopies(10, loop).stream().flatMap(List::stream).toList()) {
      group.add(call.request());
      if (!call.name().isEmpty()) {
        groups.add(group);
        names.add(call.name());
        group = new ArrayList<>();
      }
    }
    List<Double> changes = changesIn(groups).get(unit);
    Map<String, List<Double>> byName = new LinkedHashMap<>();
    for (int i = names.size() / 5; i < names.size(); i++) { // two loops of the ten are to warm up
      byName.computeIfAbsent(names.get(i), name -> new ArrayList<>()).add(changes.get(i));
    }
    boolean isBytes = unit.equals(BYTES);
    return byName.entrySet().stream()
        .map(
            call ->
                new Rate(call.getKey(), isBytes ? median(call.getValue()) : mean(call.getValue())))
        .filter(rate -> rate.amount() > 0)
        .sorted(comparing(Rate::amount).reversed())
        .limit(isBytes ? 1 : Long.MAX_VALUE)
        .toList();
  }

  /**
   * Returns what each group of calls adds to the count of each unit. The exact units come first.
   */
  private Map<String, List<Double>> changesIn(List<List<JsonObject>> groups) {
    List<JsonObject> program = new ArrayList<>(setUp.stream().map(LoopCall::request).toList());
    program.add(COUNT);
    for (List<JsonObject> group : groups) {
      program.addAll(group);
      program.add(COUNT);
    }
    Map<String, List<Double>> changes = new LinkedHashMap<>();
    JsonObject before = null;
    for (JsonObject answer : subject.run(program)) {
      rejects |= answer.get("rejected").getAsBoolean();
      if (answer.get("memory") instanceof JsonObject now) {
        for (String unit : before == null ? List.<String>of() : now.keySet()) {
          double change = now.get(unit).getAsDouble() - before.get(unit).getAsDouble();
          changes.computeIfAbsent(unit, first -> new ArrayList<>()).add(change);
        }
        before = now;
      }
    }
    return changes;
  }

  private static double mean(List<Double> values) {
    return values.stream().mapToDouble(value -> value).average().orElse(0);
  }

  private static double median(List<Double> values) {
    List<Double> sorted = values.stream().sorted().toList();
    return (sorted.get((sorted.size() - 1) / 2) + sorted.get(sorted.size() / 2)) / 2;
  }

  private static String rounded(double rate) {
    return BigDecimal.valueOf(rate).round(new MathContext(3)).stripTrailingZeros().toPlainString();
  }
}
