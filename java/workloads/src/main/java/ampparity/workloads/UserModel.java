package ampparity.workloads;

import ampparity.training.Adam;
import ampparity.training.ExactOptimizer;
import ampparity.training.ExportedModel;
import ampparity.training.RmsProp;
import ampparity.training.Sgd;
import com.google.gson.FieldNamingPolicy;
import com.google.gson.Gson;
import com.google.gson.GsonBuilder;
import com.google.gson.JsonArray;
import com.google.gson.JsonElement;
import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import org.bytedeco.javacpp.BytePointer;
import org.bytedeco.pytorch.StringTensorDict;
import org.bytedeco.pytorch.Tensor;
import org.bytedeco.pytorch.TensorVector;

/** A user's exported model, with the optimizer that parity_tests/export/optimizers.py describes. */
final class UserModel {
  private static final Gson GSON =
      new GsonBuilder()
          .setFieldNamingPolicy(FieldNamingPolicy.LOWER_CASE_WITH_UNDERSCORES)
          .create();

  private record Described(
      String kind, boolean fused, List<List<String>> parameters, JsonArray groups) {}

  private record Form(List<String> names) {
    Map<String, Tensor> named(List<Tensor> batch) {
      Map<String, Tensor> named = new HashMap<>();
      for (int i = 0; i < batch.size(); i++) {
        named.put(names.get(i), batch.get(i));
      }
      return named;
    }
  }

  private interface Constructor<O> {
    ExactOptimizer<O> make(TensorVector parameters, double rate, O options);
  }

  private UserModel() {}

  static Workload build(Path folder) throws IOException {
    ExportedModel model =
        ExportedModel.load(folder.resolve("model.safetensors")).usePythonsSettings();
    Described described =
        GSON.fromJson(Files.readString(folder.resolve("optimizer.json")), Described.class);
    ExactOptimizer<?> optimizer =
        switch (described.kind()) {
          case "Sgd" -> make(Sgd::new, Sgd.Options.class, described, model);
          case "RmsProp" -> make(RmsProp::new, RmsProp.Options.class, described, model);
          default ->
              make(
                  described.fused() ? Adam::fused : Adam::new,
                  Adam.Options.class,
                  described,
                  model);
        };
    Form form = GSON.fromJson(Files.readString(folder.resolve("batch.json")), Form.class);
    Workload.Phase phase =
        new Workload.Phase("loss", model, optimizer, batch -> model.forward(form.named(batch)));
    return new Workload(model, null, 0, List.of(phase));
  }

  /** Takes over the rate and the options of each group. */
  static void mirror(ExactOptimizer<?> optimizer, String json) {
    JsonArray groups = GSON.fromJson(json, JsonArray.class);
    for (int i = 0; i < groups.size(); i++) {
      optimizer.setLearningRate(i, rateOf(groups.get(i)));
      if (optimizer instanceof Adam adam) {
        adam.setOptions(i, GSON.fromJson(groups.get(i), Adam.Options.class));
      } else if (optimizer instanceof Sgd sgd) {
        sgd.setOptions(i, GSON.fromJson(groups.get(i), Sgd.Options.class));
      } else {
        ((RmsProp) optimizer).setOptions(i, GSON.fromJson(groups.get(i), RmsProp.Options.class));
      }
    }
  }

  private static <O> ExactOptimizer<O> make(
      Constructor<O> constructor, Class<O> kind, Described described, ExportedModel model) {
    StringTensorDict named = model.named_parameters();
    ExactOptimizer<O> optimizer = null;
    for (int i = 0; i < described.groups().size(); i++) {
      TensorVector parameters = new TensorVector();
      for (String name : described.parameters().get(i)) {
        parameters.push_back(named.get(new BytePointer(name, StandardCharsets.UTF_8)));
      }
      JsonElement group = described.groups().get(i);
      if (optimizer == null) {
        optimizer = constructor.make(parameters, rateOf(group), GSON.fromJson(group, kind));
      } else {
        optimizer.addGroup(parameters, rateOf(group), GSON.fromJson(group, kind));
      }
    }
    return optimizer;
  }

  private static double rateOf(JsonElement group) {
    return group.getAsJsonObject().get("lr").getAsDouble();
  }
}
