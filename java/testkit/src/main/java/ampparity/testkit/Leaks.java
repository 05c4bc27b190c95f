package ampparity.testkit;

import ampparity.testkit.Vectors.Call;
import com.google.gson.JsonArray;
import com.google.gson.JsonObject;
import java.math.BigDecimal;
import java.math.MathContext;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collections;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.stream.Collectors;
import java.util.stream.IntStream;

/** Runs a loop until the port's memory stands still, or has plainly not: as judge/leaks.py does. */
final class Leaks {
  /** With no leak, the unit is null. */
  record Result(
      String unit, Map<String, Double> byCall, boolean leavesPointersToTheScope, boolean rejects) {
    String rates(String word) {
      return byCall.entrySet().stream()
          .map(call -> rounded(call.getValue()) + " " + word + " " + call.getKey())
          .collect(Collectors.joining(word.equals("in") ? "; " : ", "));
    }

    String asPinned() {
      return unit.equals(BYTES) || byCall.isEmpty() ? unit : unit + "; " + rates("in");
    }

    private static String rounded(double rate) {
      return BigDecimal.valueOf(rate)
          .round(new MathContext(3))
          .stripTrailingZeros()
          .toPlainString();
    }
  }

  private static final String BYTES = "bytes";
  private static final String LEFT_TO_SCOPE = "left to the scope";
  private static final double FEWEST_BYTES = 128;
  private static final JsonObject COUNT = Subject.op("count_memory");

  private final Subject subject;
  private final Vectors.Memory plan;
  private final List<JsonObject> setUp = new ArrayList<>();
  private final List<Call> loop = new ArrayList<>();

  private boolean rejects;

  /** The worst of the loops. */
  static Result measure(Subject subject, Vectors.Memory plan) {
    Result worst = new Result(null, Map.of(), false, false);
    for (Vectors.Loop loop : plan.loops()) {
      Result result = new Leaks(subject, plan, loop).measure();
      if (result.unit() != null) {
        return result;
      }
      if (result.rejects() || (result.leavesPointersToTheScope() && !worst.rejects())) {
        worst = result;
      }
    }
    return worst;
  }

  private Leaks(Subject subject, Vectors.Memory plan, Vectors.Loop given) {
    this.subject = subject;
    this.plan = plan;
    // All but the first call of the set-up make the fused optimizer b, with its parameter q.
    boolean isFused = subject.offers.contains("fused");
    given.setUp().stream()
        .limit(isFused ? Long.MAX_VALUE : 1)
        .filter(this::isOffered)
        .forEach(call -> setUp.add(call.request()));
    for (Call call : given.calls()) {
      JsonObject request = call.request().deepCopy();
      if (!isFused && request.has("gradients")) {
        request.getAsJsonObject("gradients").remove("q");
      }
      if (isOffered(call) && (isFused || !call.name().contains("fused"))) {
        loop.add(new Call(request, call.needs(), call.name()));
      }
    }
  }

  private Result measure() {
    Map<String, double[]> rates = new LinkedHashMap<>();
    boolean leavesPointers = false;
    for (int times : plan.rounds()) {
      rates.clear();
      changesIn(round(times))
          .forEach(
              (unit, changes) ->
                  rates.put(
                      unit,
                      Arrays.stream(changes)
                          .skip(plan.windows() / 2)
                          .map(change -> change / times)
                          .sorted()
                          .toArray()));
      leavesPointers = Arrays.stream(rates.remove(LEFT_TO_SCOPE)).anyMatch(rate -> rate > 0);
      if (rates.keySet().stream().noneMatch(unit -> mayGrow(unit, rates.get(unit)))) {
        break;
      }
    }
    for (String unit : rates.keySet()) {
      if (growsSteadily(unit, rates.get(unit))) {
        return new Result(unit, byCall(unit), false, rejects);
      }
    }
    return new Result(null, Map.of(), leavesPointers, rejects);
  }

  private static boolean mayGrow(String unit, double[] sorted) {
    return unit.equals(BYTES)
        ? sorted[sorted.length - 3] > FEWEST_BYTES
        : Arrays.stream(sorted).sum() > 0;
  }

  private static boolean growsSteadily(String unit, double[] sorted) {
    double usual = median(sorted);
    double spread = median(Arrays.stream(sorted).map(rate -> Math.abs(rate - usual)).toArray());
    return unit.equals(BYTES) ? usual > FEWEST_BYTES && spread < usual / 4 : sorted[0] > 0;
  }

  private List<JsonObject> round(int times) {
    JsonArray calls = new JsonArray();
    loop.forEach(call -> calls.add(call.request()));
    JsonObject window = Subject.op("repeat");
    window.addProperty("times", times);
    window.add("calls", calls);
    List<JsonObject> program = new ArrayList<>(List.of(COUNT));
    Collections.nCopies(plan.windows(), List.of(window, COUNT)).forEach(program::addAll);
    return program;
  }

  private Map<String, Double> byCall(String unit) {
    List<JsonObject> program = new ArrayList<>(List.of(COUNT));
    List<String> names = new ArrayList<>();
    for (int i = 0; i < 10; i++) {
      for (Call call : loop) {
        program.add(call.request());
        if (!call.name().isEmpty()) {
          program.add(COUNT);
          names.add(i < 2 ? "" : call.name()); // the first two are to warm up
        }
      }
    }
    double[] changes = changesIn(program).get(unit);
    Map<String, Double> rates = new LinkedHashMap<>();
    for (String name : names.stream().filter(name -> !name.isEmpty()).distinct().toList()) {
      double[] seen =
          IntStream.range(0, names.size())
              .filter(i -> names.get(i).equals(name))
              .mapToDouble(i -> changes[i])
              .toArray();
      rates.put(name, unit.equals(BYTES) ? median(seen) : Arrays.stream(seen).average().orElse(0));
    }
    return rates.entrySet().stream()
        .filter(call -> call.getValue() > 0)
        .sorted(Map.Entry.<String, Double>comparingByValue().reversed())
        .limit(unit.equals(BYTES) ? 1 : Long.MAX_VALUE)
        .collect(
            Collectors.toMap(
                Map.Entry::getKey, Map.Entry::getValue, (a, b) -> a, LinkedHashMap::new));
  }

  /** From each count to the next, by unit. The exact ones come first. */
  private Map<String, double[]> changesIn(List<JsonObject> calls) {
    List<JsonObject> program = new ArrayList<>(setUp);
    program.addAll(calls);
    List<JsonObject> answers = subject.run(program);
    rejects |= answers.stream().anyMatch(answer -> answer.get("rejected").getAsBoolean());
    List<JsonObject> counts =
        answers.stream()
            .filter(answer -> answer.has("memory"))
            .map(answer -> answer.getAsJsonObject("memory"))
            .toList();
    Map<String, double[]> changes = new LinkedHashMap<>();
    for (String unit : counts.get(0).keySet()) {
      changes.put(
          unit,
          IntStream.range(1, counts.size())
              .mapToDouble(
                  i ->
                      counts.get(i).get(unit).getAsDouble()
                          - counts.get(i - 1).get(unit).getAsDouble())
              .toArray());
    }
    return changes;
  }

  private boolean isOffered(Call call) {
    return subject.offers.containsAll(call.needs());
  }

  private static double median(double[] values) {
    double[] sorted = Arrays.stream(values).sorted().toArray();
    return (sorted[(sorted.length - 1) / 2] + sorted[sorted.length / 2]) / 2;
  }
}
