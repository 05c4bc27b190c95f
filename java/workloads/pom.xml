<?xml version="1.0" encoding="UTF-8"?>
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <parent>
    <groupId>ampparity</groupId>
    <artifactId>amp-parity</artifactId>
    <version>0.1.0</version>
    <relativePath>../../pom.xml</relativePath>
  </parent>
  <artifactId>javacpp-amp-workloads</artifactId>
  <name>JavaCPP AMP workloads</name>
  <description>The models that both languages train, and a command line</description>

  <dependencies>
    <dependency>
      <groupId>ampparity</groupId>
      <artifactId>javacpp-amp-training</artifactId>
      <version>${project.version}</version>
    </dependency>
    <dependency>
      <groupId>info.picocli</groupId>
      <artifactId>picocli</artifactId>
      <version>4.7.7</version>
    </dependency>
  </dependencies>
</project>
