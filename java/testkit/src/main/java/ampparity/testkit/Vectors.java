package ampparity.testkit;

import com.google.gson.FieldNamingPolicy;
import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import com.google.gson.JsonObject;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.Reader;
import java.io.UncheckedIOException;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.stream.Stream;

/** What {@code amp-parity vectors} wrote into this jar. */
record Vectors(String torch, List<Case> cases, List<String> leftOut, Memory memory) {
  record Step(JsonObject request, JsonObject answer, String text) {}

  record Case(
      String name,
      String rule,
      List<String> needs,
      int edition,
      List<Step> steps,
      List<String> without) {}

  record Call(JsonObject request, List<String> needs, String name) {}

  record Loop(List<Call> setUp, List<Call> calls) {}

  record Memory(String name, String rule, List<Integer> rounds, int windows, List<Loop> loops) {}

  private record File(String torch, List<String> without, List<String> leftOut, List<Case> cases) {}

  private static final Gson GSON =
      new GsonBuilder()
          .setFieldNamingPolicy(FieldNamingPolicy.LOWER_CASE_WITH_UNDERSCORES)
          .create();

  /** Those of that libtorch's torch. A case that only the other torch has counts as left out. */
  static Vectors of(String libtorch) {
    boolean isOlder = libtorch.startsWith("2.10.");
    Vectors own = bundled(isOlder ? "2.10" : "2.13");
    List<String> leftOut = bundled(isOlder ? "2.13" : "2.10").names();
    leftOut.removeAll(own.names());
    leftOut.addAll(own.leftOut);
    return new Vectors(own.torch, own.cases, leftOut, own.memory);
  }

  private static Vectors bundled(String folder) {
    List<File> files =
        Stream.of("scaler", "autocast", "operators")
            .map(name -> read(folder + "/" + name, File.class))
            .toList();
    List<Case> cases = new ArrayList<>();
    for (File file : files) {
      for (Case c : file.cases()) {
        cases.add(new Case(c.name(), c.rule(), c.needs(), c.edition(), c.steps(), file.without()));
      }
    }
    return new Vectors(
        files.get(0).torch(),
        cases,
        files.get(0).leftOut(),
        read(folder + "/memory", Memory.class));
  }

  List<String> names() {
    List<String> names = new ArrayList<>(leftOut);
    cases.forEach(named -> names.add(named.name()));
    names.add(memory.name());
    return names;
  }

  private static <T> T read(String name, Class<T> kind) {
    try (Reader reader =
        new InputStreamReader(
            Vectors.class.getResourceAsStream(name + ".json"), StandardCharsets.UTF_8)) {
      return GSON.fromJson(reader, kind);
    } catch (IOException e) {
      throw new UncheckedIOException(e);
    }
  }
}
