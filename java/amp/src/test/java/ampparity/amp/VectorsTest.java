package ampparity.amp;

import static org.assertj.core.api.Assertions.assertThat;
import static org.assertj.core.api.Assertions.assertThatThrownBy;
import static org.junit.jupiter.api.DynamicTest.dynamicTest;

import ampparity.bridge.BundledPort;
import ampparity.bridge.Driver;
import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import java.io.InputStreamReader;
import java.io.Reader;
import java.nio.charset.StandardCharsets;
import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.stream.Stream;
import org.junit.jupiter.api.BeforeAll;
import org.junit.jupiter.api.DynamicTest;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.api.TestFactory;

/** Replays what {@code amp-parity vectors} wrote: torch's answers, with no Python at hand. */
class VectorsTest {
  private static final List<String> COMPARED =
      List.of("rejected", "parameters", "gradients", "scale", "state", "output");
  private static Driver driver;
  private static List<JsonObject> cases;

  @BeforeAll
  static void load() throws Exception {
    driver = new Driver(BundledPort.class.getName());
    try (Reader reader =
        new InputStreamReader(
            VectorsTest.class.getResourceAsStream("/vectors/scaler.json"),
            StandardCharsets.UTF_8)) {
      JsonObject file = JsonParser.parseReader(reader).getAsJsonObject();
      assertThat(file.get("version").getAsInt()).isOne();
      cases = objectsIn(file, "cases");
    }
  }

  @TestFactory
  Stream<DynamicTest> everyVectorHolds() {
    assertThat(cases).hasSizeGreaterThan(100);
    return cases.stream().map(c -> dynamicTest(c.get("name").getAsString(), () -> replay(c)));
  }

  @Test
  void anAnswerThatIsOffByOneBitIsNoticed() {
    JsonObject vector = cases.get(0).deepCopy();
    JsonObject answer = objectsIn(vector, "steps").get(0).getAsJsonObject("answer");
    answer.addProperty("scale", Math.nextUp(answer.get("scale").getAsDouble()));
    assertThatThrownBy(() -> replay(vector)).isInstanceOf(AssertionError.class);
  }

  private static void replay(JsonObject vector) throws Exception {
    driver.answer("{\"op\":\"reset\"}");
    for (JsonObject step : objectsIn(vector, "steps")) {
      JsonElement answer = JsonParser.parseString(driver.answer(step.get("request").toString()));
      assertThat(values(answer))
          .as("%s After %s", vector.get("rule"), step.get("request"))
          .isEqualTo(values(step.get("answer")));
    }
  }

  private static List<JsonObject> objectsIn(JsonObject json, String key) {
    return json.getAsJsonArray(key).asList().stream().map(JsonElement::getAsJsonObject).toList();
  }

  /** Every single value by its path, as text that is equal only if the bits are. */
  private static Map<String, String> values(JsonElement answer) {
    Map<String, String> values = new TreeMap<>();
    COMPARED.forEach(field -> collect(field, answer.getAsJsonObject().get(field), values));
    values.remove("output.requires_grad", "false"); // which may be left out
    return values;
  }

  private static void collect(String path, JsonElement json, Map<String, String> values) {
    if (json == null) {
      return;
    }
    if (json.isJsonObject()) {
      json.getAsJsonObject()
          .asMap()
          .forEach((key, item) -> collect(path + "." + key, item, values));
    } else if (json.isJsonArray()) {
      for (int i = 0; i < json.getAsJsonArray().size(); i++) {
        collect(path + "[" + i + "]", json.getAsJsonArray().get(i), values);
      }
    } else {
      String text = json.getAsString();
      values.put(path, text.matches("-?\\d.*") ? Double.toString(Double.parseDouble(text)) : text);
    }
  }
}
